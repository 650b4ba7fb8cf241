package session

import (
	"errors"
	"fmt"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
)

// Request is a COMPOUND, less its SEQUENCE, over all the attempts that it takes.
type Request struct {
	Ops []wire.Op
	// Main is the one of Ops that the request is about. Once it has succeeded so has
	// the request, whatever becomes of those after it. If it is nil, all must succeed.
	Main wire.Op
	// Name labels the metrics. If it is zero, Main does.
	Name    wire.OpCode
	Mutates bool
	// Keyed makes the request take effect once for the key of nfs.WithKey.
	Keyed bool
	Memo
	// Bulky says that the reply may be as large as the session allows.
	Bulky bool
	// LongReply says that the server has no room to keep the reply, so a lost one is lost for good.
	LongReply bool
	// Releases says that the request gives up its stateid, so a refusal of it needs no recovery.
	Releases bool
	// Recovery lets the request pass while others wait. Only the state manager sends these.
	Recovery bool
	// Fit, if set, runs before each attempt with the most data that a call and a reply can carry.
	Fit func(call, reply uint32)
	// Consume, if set, runs while results that alias the reply are valid.
	Consume func()
	// Keep, if set, is given the memory of each attempt's reply, so that results which alias the last stay valid.
	Keep func(*rpc.Buffer)
	// Steps, if set, puts operations around Ops, and takes the place of Consume.
	Steps Steps

	// Done counts the operations that succeeded from the first of Ops on, piggybacked ones included.
	Done int
	// Uncertain says that an attempt may have taken effect, and its answer is lost for good.
	Uncertain bool
	// Recalled says that the outcome is that of an earlier request with the same key, whose caller may have acted on it.
	Recalled bool
	// Replaying says that the request has no answer yet, and State.Replayed will get it.
	Replaying bool

	via           rpc.Link
	entry         *entry
	before, after []wire.Op // from Steps, for this attempt
	// These last from one Do to the next, since a request may have to reopen its file between them.
	attempts, rejections int
	uncached             bool // the server has no room to keep the reply
}

// Steps are operations that go with a request and are no part of its outcome: its repeat may
// have others, and if one of them stops the request, the key can be used again.
type Steps interface {
	// Plan runs before each attempt, and may end the request with an error. The first operation of
	// before is a PUTFH and the last a VERIFY or a WRITE. No failure of after fails the request.
	Plan(r *Request, limits wire.Channel) (before, after []wire.Op, err error)
	// Consume runs while results that alias the reply are valid.
	Consume()
	// Took follows an attempt that was answered, with how many succeeded of before, Ops and after.
	Took(before, own, after int)
}

// Memo is what the journal keeps with a request, for its repeat.
type Memo struct {
	// Tag, unless zero, names state that the request acquires. That must be given back even
	// if the caller goes away, so the reply is then fetched from the server's reply cache.
	Tag uint64
	// Birthmark is that of the file that the request creates; see package resent.
	Birthmark nfs.Time
}

// Hooks let the State take part in each attempt, with no recovery between Prepare and Finish.
type Hooks struct {
	// Prepare, if set, may end the request with an error, or return operations to piggyback on it.
	Prepare func(limits wire.Channel) ([]wire.Op, error)
	// Guard, if set, may end the request each time that it is about to go on a connection.
	Guard func() error
	// Finish, if set, follows a Prepare that succeeded. It gets OK, a refusal or NoAnswer.
	Finish func(nfs.Status)
}

// NoAnswer is the status of an attempt that brought no results.
const NoAnswer = ^nfs.Status(0)

// On returns a request about main, which runs on the file h before the rest.
func On(h nfs.Handle, main wire.Op, rest ...wire.Op) *Request {
	return &Request{Ops: append([]wire.Op{&wire.PutFH{Handle: h}, main}, rest...), Main: main}
}

func (r *Request) name() string {
	if r.Name == 0 && r.Main != nil {
		return r.Main.Code().String()
	}
	return r.Name.String()
}

// Succeeded says whether op has its result.
func (r *Request) Succeeded(op wire.Op) bool {
	return slices.Contains(r.Ops[:min(r.Done, len(r.Ops))], op)
}

// Len counts the operations of this attempt, before any are piggybacked.
func (r *Request) Len() int { return len(r.before) + len(r.Ops) + len(r.after) }

// End is what Done would be if all those succeeded.
func (r *Request) End() int { return len(r.Ops) + len(r.after) }

// takeAnswer is setResult for an attempt, in which done counts the steps too.
func (r *Request) takeAnswer(done int, status nfs.Status) nfs.Status {
	own := max(done-len(r.before), 0)
	if r.Steps != nil {
		r.Steps.Took(done-own, min(own, len(r.Ops)), min(max(own-len(r.Ops), 0), len(r.after)))
	}
	return r.setResult(own, status)
}

// setResult takes in how far the server got, and returns the request's status.
func (r *Request) setResult(done int, status nfs.Status) nfs.Status {
	if r.Done = done; done >= len(r.Ops) || r.Succeeded(r.Main) {
		return wire.OK
	}
	return status
}

// changesState says that the server must keep the reply, and that later calls must not be overtaken.
func (r *Request) changesState() bool { return r.Mutates || r.Tag != 0 }

// IsAnswer says whether err is a status from the server, not a failure to get one.
func IsAnswer(err error) bool {
	_, ok := errors.AsType[nfs.Status](err)
	return ok
}

func asError(status nfs.Status) error {
	if status == wire.OK {
		return nil
	}
	return status
}

// endsSession says whether a status of SEQUENCE blames the session, not the request.
func endsSession(status nfs.Status) bool {
	return slices.Contains([]nfs.Status{
		wire.ErrBadSession, wire.ErrDeadSession, wire.ErrStaleClientID, wire.ErrExpired, wire.ErrConnNotBoundToSession,
		wire.ErrSeqMisordered, wire.ErrSeqFalseRetry, wire.ErrBadSlot, wire.ErrBadHighSlot,
	}, status)
}

func rejectsStateID(status nfs.Status) bool {
	return slices.Contains([]nfs.Status{
		wire.ErrBadStateID, wire.ErrStaleStateID, wire.ErrOldStateID, wire.ErrExpired, wire.ErrAdminRevoked, wire.ErrStaleClientID,
	}, status)
}

// neutral turns the statuses that only NFSv4 has into those of nfs.Client.
func neutral(status nfs.Status) error {
	switch status {
	case wire.ErrBadHandle, wire.ErrFHExpired:
		return nfs.ErrStale
	case wire.ErrNotSame:
		return nfs.ErrBadCookie
	case wire.ErrOpIllegal, wire.ErrUnionNotSupp, wire.ErrOffloadNoReqs, wire.ErrLockNotSupp, wire.ErrLockRange:
		return nfs.ErrNotSupp
	case wire.ErrBadRange:
		return nfs.ErrInval
	case wire.ErrMoved:
		return fmt.Errorf("the server refers to another one for this directory, and referrals are not followed: %w", nfs.ErrXDev)
	default:
		return asError(status)
	}
}
