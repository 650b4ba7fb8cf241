package nfs

import "context"

// Cred is the AUTH_SYS identity of a call.
type Cred struct {
	UID, GID uint32
	Groups   []uint32 // at most 16
}

type (
	credKey      struct{}
	interruptKey struct{}
	mutationKey  struct{}
)

// WithCred makes calls present cred in place of Config.Cred.
func WithCred(ctx context.Context, cred Cred) context.Context {
	return context.WithValue(ctx, credKey{}, cred)
}

// CredOf returns the identity that WithCred set, or else fallback.
func CredOf(ctx context.Context, fallback Cred) Cred {
	if cred, ok := ctx.Value(credKey{}).(Cred); ok {
		return cred
	}
	return fallback
}

// WithInterrupt lets a call end with ErrInterrupted once interrupt is closed, but
// only during an outage, and only if the call changes nothing or was never sent.
// Harmless signals interrupt callers all the time, so a healthy call ignores it.
func WithInterrupt(ctx context.Context, interrupt <-chan struct{}) context.Context {
	return context.WithValue(ctx, interruptKey{}, interrupt)
}

// InterruptOf returns the channel that WithInterrupt set, or nil.
func InterruptOf(ctx context.Context) <-chan struct{} {
	interrupt, _ := ctx.Value(interruptKey{}).(<-chan struct{})
	return interrupt
}

// WithKey names one call of Create, Make, Link, Remove, RemoveDir, Rename, SetXattr
// or RemoveXattr. If the process dies, its successor repeats the call under the same
// key and gets the first outcome, not a second effect. Client.Settle ends that.
func WithKey(ctx context.Context, key uint64) context.Context {
	return context.WithValue(ctx, mutationKey{}, key)
}

// KeyOf returns the key that WithKey set, or zero.
func KeyOf(ctx context.Context) uint64 {
	key, _ := ctx.Value(mutationKey{}).(uint64)
	return key
}
