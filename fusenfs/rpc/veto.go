package rpc

import (
	"context"
	"errors"
)

// ErrVetoed ends a call that its veto kept from being sent, or from being sent again.
var ErrVetoed = errors.New("the call was withdrawn before it was sent")

type vetoKey struct{}

// WithVeto returns a context whose calls ask veto before each send, and end if it says so.
// Unlike a cancellation, that leaves a call which is on its way to get its answer.
func WithVeto(ctx context.Context, veto func() bool) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	return context.WithValue(ctx, vetoKey{}, func() {
		if veto() {
			cancel(ErrVetoed)
		}
	}), func() { cancel(nil) }
}

// MaySend asks the veto, if ctx has one.
func MaySend(ctx context.Context) error {
	if ask, ok := ctx.Value(vetoKey{}).(func()); ok {
		ask()
		return context.Cause(ctx)
	}
	return nil
}
