package fs

// signal wakes all who wait for the next change of something. Its owner's lock guards it.
type signal struct{ next chan struct{} }

func (s *signal) wait() <-chan struct{} {
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

func (s *signal) raise() {
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// gate is a lock that is held across calls to the server, so waiting for it can be given up.
type gate chan struct{}

func newGate() gate {
	g := make(gate, 1)
	g.leave()
	return g
}

func (g gate) enter(c call) error { return c.wait(g) }
func (g gate) leave()             { g <- struct{}{} }
