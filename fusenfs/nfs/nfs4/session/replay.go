package session

import (
	"slices"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// disarm makes a request good only for fetching its reply from the server's cache. Its first
// PUTFH becomes a RESTOREFH, which fails with nothing saved. The number of operations stays,
// since Linux takes any other for a false retry.
//
// A replay comes at any time later, and nobody can veto it. So it must not write what the
// steps held, nor act on what they saw.
func disarm(ops []wire.Op) []wire.Op {
	return slices.Concat([]wire.Op{&wire.RestoreFH{}}, ops[1:])
}

func isDisarmed(ops []wire.Op) bool { return len(ops) > 0 && ops[0].Code() == wire.OpRestoreFH }

// newReplay returns the COMPOUND of a request in the journal.
func newReplay(sl *slot, ops []wire.Op) *compound {
	x := newCompound(sl, "replay", true, ops)
	if !isDisarmed(ops) {
		return x
	}
	x.call.Decode = func(d *xdr.Decoder) error {
		// The reply is either the refusal of the disarmed request, or the first one's.
		trial := xdr.NewDecoder(d.Rest())
		if wire.DecodeReply(trial, &x.sequence, ops[0]); trial.Err() != nil {
			x.ops = slices.Concat([]wire.Op{&wire.PutFH{}}, ops[1:])
		}
		return x.decode(d)
	}
	return x
}

// leadingSteps counts the operations of a journal's request that Steps.Plan put first. They end
// in a VERIFY or a WRITE, which no such request has of its own.
func leadingSteps(ops []wire.Op) int {
	for i, op := range slices.Backward(ops) {
		if op.Code() == wire.OpVerify || op.Code() == wire.OpWrite {
			return i + 1
		}
	}
	return 0
}
