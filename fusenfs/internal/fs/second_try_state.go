package fs

import (
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

// A second try may go on under the next process, or may have ended in a refusal that no process hears of.

// saveVerdict needs secondTries.mu. One that cannot be recorded only goes unknown to a successor.
func (p *pass) saveVerdict(r request, n *node, call systemCall) {
	p.verdict.Free()
	p.verdict, _ = state.Put(r.fs.store, verdictKind, &verdictRecord{
		thread: uint64(r.thread), node: n.id, givenBy: r.Unique,
		uid: uint64(p.judged.UID), gid: uint64(p.judged.GID), mode: uint64(p.judged.Mode),
	}, call.registers)
}

// restore takes over the tries that an earlier process had begun, and the kernel may not have ended.
func (t *secondTries) restore(fs *FS) {
	for r := range state.All[passRecord](fs.store, passKind) {
		fields := r.Fields()
		if usedBy := fields.usedBy.Load(); fs.kernel.Replayed(fields.givenBy) || usedBy != 0 && !fs.kernel.Replayed(usedBy) {
			r.Free()
			continue
		}
		try := t.owe(uint32(fields.thread), fs.clock.Now())
		try.passes[fields.node] = &pass{record: r, second: true}
		try.call = fs.callOf(uint32(fields.thread)) // a thread that is on its try is waiting for us
	}
	for r := range state.All[verdictRecord](fs.store, verdictKind) {
		fields := r.Fields()
		try := t.byThread[uint32(fields.thread)]
		if try == nil || try.passes[fields.node] == nil || fs.kernel.Replayed(fields.givenBy) {
			r.Free()
			continue
		}
		p := try.passes[fields.node]
		p.verdict.Free()
		p.verdict, p.judged = r, &ownership.Owner{UID: uint32(fields.uid), GID: uint32(fields.gid), Mode: uint32(fields.mode)}
		try.call.kind, try.call.registers = openCall, string(r.Tail())
	}
}
