package writeback

import (
	"time"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/nfs"
)

// How long written data waits for more before it is sent, and before it is committed.
const (
	sendDelay   = time.Second
	commitDelay = 5 * time.Second
)

func (q *Queue) await(wait broadcast.Wait, done func() bool) (err error) {
	for err == nil && !done() {
		moved := q.progress.Next()
		q.lock.Unlock()
		err = wait(moved)
		q.lock.Lock()
	}
	return err
}

func (q *Queue) startSending() (goal uint64) {
	q.sendBefore = q.nextNumber()
	q.pump()
	return q.sendBefore
}

// Send returns once the server has answered for all that is buffered now.
func (q *Queue) Send(wait broadcast.Wait) error {
	goal := q.startSending()
	return q.await(wait, func() bool { return !q.mustResend && q.retired+uint64(len(q.answered())) >= goal })
}

// StartCommit is Commit without the wait.
func (q *Queue) StartCommit() {
	q.commitBefore = q.nextNumber()
	q.startSending()
}

// Commit returns once all that is buffered now is stable or, as File.Unsaved was told, given up.
func (q *Queue) Commit(wait broadcast.Wait) error {
	q.StartCommit()
	goal := q.commitBefore
	return q.await(wait, func() bool { return q.retired >= goal })
}

// Piggyback is a change of attributes that goes in the same round trip as a write.
type Piggyback struct {
	set  *nfs.SetAttr
	Done bool // valid after the next Commit
}

// Piggyback has the next Commit apply set after the data, if that is a single unsent write.
// Otherwise it returns nil.
func (q *Queue) Piggyback(set *nfs.SetAttr) *Piggyback {
	if len(q.extents) != 1 || q.sent != 0 {
		return nil
	}
	q.extents[0].piggyback = &Piggyback{set: set}
	return q.extents[0].piggyback
}

// PushOld sends and commits what has waited long enough. Call it about every second.
func (q *Queue) PushOld() {
	switch {
	case q.Empty():
	case time.Since(q.extents[0].queuedAt) >= commitDelay:
		q.StartCommit()
	case time.Since(q.extents[len(q.extents)-1].queuedAt) >= sendDelay:
		q.startSending()
	}
}
