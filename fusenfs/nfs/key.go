package nfs

import "context"

type mutationKey struct{}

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
