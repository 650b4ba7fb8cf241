package nfs

import (
	"context"
	"errors"
)

// Piggyback holds steps that go with one call of Create, Make, Link, Remove, RemoveDir, Rename, Open or
// Write. NFSv4 sends them in the call's own COMPOUND if the session allows that many operations.
// Otherwise each is a call of its own. No server runs them atomically with the call.
//
// A repeat under WithKey whose first outcome is known runs none of them. Nor does an expectation
// fail a change of names that may have taken effect already. A Write leaves nothing to judge by,
// so after a lost session ErrUnexpected does not rule out that its first copy ran.
type Piggyback struct {
	// Expect comes first. If one is not met, the call fails with ErrUnexpected and nothing is done.
	Expect []Expectation
	// First is stable before the call begins. If it fails, so does the call, with a *FirstError.
	First *FirstWrite
	// Peek follows an Open that reads no Contents, where that costs no round trip. It never fails the call.
	Peek *Peek
	// Contents goes with an Open for reading, where that adds no wait for the server. It never fails the call.
	Contents *Contents
	// Xattrs follows an Open, where that costs no round trip. It never fails the call.
	Xattrs *XattrNames
	// FollowUp follows a stable Write, where that costs no round trip. It never fails the call.
	FollowUp *FollowUp
	// Delegate goes with an Open for reading. It never fails the call.
	Delegate *Delegate
}

// IsZero reports whether there are no steps.
func (p Piggyback) IsZero() bool {
	return len(p.Expect) == 0 && p.First == nil && p.Peek == nil && p.Contents == nil && p.Xattrs == nil && p.FollowUp == nil && p.Delegate == nil
}

// Expectation says that a file exists and, unless Name is empty, has that name in Dir. With no File it says
// that the name is free. That always takes a call of its own, since a failed LOOKUP ends a COMPOUND.
type Expectation struct {
	Dir    Handle
	Name   string
	File   Handle
	FileID uint64
	// IfFree leaves it unchecked where that would cost a round trip. On NFSv4 it never does
	// for the only step of a Write, or of an Open.
	IfFree bool
}

// FirstWrite is a small write with no open. The client sets Done once all of it is stable.
// A call can succeed without that: a repeat may not have run it, and a server may write too little
// in the call's COMPOUND and then refuse the rest.
type FirstWrite struct {
	File   Handle
	Offset uint64
	Data   []byte
	Done   bool
}

// Peek is a small read with no open. If it succeeds the client sets Done, and fills Data, with
// zeros past the end of the file.
type Peek struct {
	File   Handle
	Offset uint64
	Data   []byte
	Done   bool
}

// Contents is a read of the start of the file that is opened. If it succeeds the client sets Done and Data.
type Contents struct {
	Limit int // at most Info.MaxRead
	Data  []byte
	Done  bool
	// Unordered says that the read was a call beside the open's, so Data may be older than the attributes.
	Unordered bool
}

// XattrNames is a ListXattrs of the file that is opened. If it brings all the names the client sets Done and Names.
type XattrNames struct {
	Limit int // in bytes, on the wire
	Names []string
	Done  bool
}

// FollowUp is a change of another file's attributes, but not of its size. If it has succeeded after all of the
// write was stable, the client sets Done and Attr. Otherwise it may or may not have been made.
type FollowUp struct {
	File Handle
	Set  SetAttr
	Attr Attr
	Done bool
}

// ErrUnexpected says that an Expectation was not met, or that the server refused to check it.
var ErrUnexpected = errors.New("the name belongs to another file by now, or to none")

// FirstError is the failure of Piggyback.First. The call itself was not run. It does not unwrap,
// so that nobody takes the stale handle of the one file for that of the other.
type FirstError struct{ Err error }

func (e *FirstError) Error() string { return e.Err.Error() }

type piggybackKey struct{}

// WithPiggyback adds p to the call that is made with the returned context.
func WithPiggyback(ctx context.Context, p Piggyback) context.Context {
	return context.WithValue(ctx, piggybackKey{}, p)
}

// TakePiggyback returns what WithPiggyback set, and a context without it for the calls that a client makes in turn.
func TakePiggyback(ctx context.Context) (Piggyback, context.Context) {
	p, _ := ctx.Value(piggybackKey{}).(Piggyback)
	if p.IsZero() {
		return p, ctx
	}
	return p, WithPiggyback(ctx, Piggyback{})
}
