package fs

import (
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// How long written data waits for more before it is sent, and before it is committed.
const (
	sendDelay   = time.Second
	commitDelay = 5 * time.Second
)

// awaitProgress waits for the queue to move. It needs node.mu, and lets go of it meanwhile.
func (f *file) awaitProgress(c call) error {
	moved := f.queue.progress.wait()
	f.node.mu.Unlock()
	defer f.node.mu.Lock()
	return c.wait(moved)
}

// send returns once the server has answered for all that is buffered now.
func (f *file) send(c call) error {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	q := &f.queue
	goal := q.nextNumber()
	q.sendBefore = goal
	for f.pump(); q.mustResend || q.retired+uint64(len(q.answered())) < goal; {
		if err := f.awaitProgress(c); err != nil {
			return err
		}
	}
	return nil
}

// commit returns once all that is buffered now is stable or, as a recorded failure, given up.
func (f *file) commit(c call) error {
	_, err := f.commitThen(c, nil)
	return err
}

// commitThen is commit. If the data is a single write, set rides with it, and done says so.
func (f *file) commitThen(c call, set *nfs.SetAttr) (done bool, err error) {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	q := &f.queue
	then := afterWrite{set: set}
	if set != nil && len(q.extents) == 1 && q.sent == 0 {
		q.extents[0].then = &then
		c = c.uninterruptible()
	}
	for goal := f.demandCommit(); q.retired < goal; {
		if err := f.awaitProgress(c); err != nil {
			return false, err
		}
	}
	return then.done, nil
}

func (f *file) beginCommit() {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	f.demandCommit()
}

func (f *file) demandCommit() (goal uint64) {
	q := &f.queue
	goal = q.nextNumber()
	q.sendBefore = goal
	q.commitBefore = goal
	f.pump()
	return goal
}

// pushOldData sends and commits what has waited long enough.
func (f *file) pushOldData() {
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	q := &f.queue
	switch {
	case len(q.extents) == 0:
	case !q.extents[0].queuedAt.within(commitDelay):
		f.demandCommit()
	case !q.extents[len(q.extents)-1].queuedAt.within(sendDelay):
		q.sendBefore = q.nextNumber()
		f.pump()
	}
}
