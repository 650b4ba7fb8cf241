package auth

import "context"

// Cred is the AUTH_SYS identity of a call.
type Cred struct {
	UID, GID uint32
	Groups   []uint32 // at most 16
}

type credKey struct{}

// WithCred makes calls present cred in place of their client's own.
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
