package volume

import "fmt"

// Refusal is the kind of a failure that is not the server's. Test for one with errors.Is.
type Refusal string

// The kinds of refusal.
const (
	ErrInvalid  Refusal = "invalid request"
	ErrNotFound Refusal = "not found"
	ErrConflict Refusal = "exists with other settings"
	ErrInTheWay Refusal = "something on the share is in the way"
	ErrTooSmall Refusal = "smaller than its source"
	ErrBusy     Refusal = "still at work"
)

func (r Refusal) Error() string { return string(r) }

// Errorf returns an error of this kind that says only what the format says.
func (r Refusal) Errorf(format string, args ...any) error {
	return refused{kind: r, text: fmt.Errorf(format, args...).Error()}
}

type refused struct {
	kind Refusal
	text string
}

func (r refused) Error() string { return r.text }
func (r refused) Unwrap() error { return r.kind }
