// Package broadcast is a condition variable whose waits are channels, so that they can be given up.
package broadcast

// Signal wakes all who wait for the next change of something. Its owner's lock guards it.
type Signal struct{ next chan struct{} }

// Next returns a channel that the next Raise closes.
func (s *Signal) Next() <-chan struct{} {
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Raise announces a change.
func (s *Signal) Raise() {
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Wait receives from ready, or returns why its caller gave up.
type Wait func(ready <-chan struct{}) error
