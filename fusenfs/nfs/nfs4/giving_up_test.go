package nfs4

import (
	"context"
	"errors"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

func soft(c *nfs.Config) {
	c.Options.Soft, c.Options.Timeout, c.Options.Retransmits = true, 3*time.Second, 0
}

func TestUnansweredUnlockSucceeds(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{}, soft)
	f := r.create("f")
	lab.Check(t, r.Lock(r.ctx, f, everything))
	err := r.strand(beforeServer, "LOCKU", func() error { return r.Unlock(r.ctx, f, everything) })()
	r.proxy.Heal()
	r.rival().awaitLocks(f.Handle, ".")
	lab.Check(t, err)
}

func TestUnansweredDowngradeLosesTheLock(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{}, soft)
	f, rival := r.create("f"), r.rival()
	lab.Check(t, r.Lock(r.ctx, f, bytesLock(0, 0, true)))
	wait := r.strand(beforeServer, "LOCK", func() error { return r.Lock(r.ctx, f, bytesLock(0, 0, false)) })
	lab.ExpectError(t, "the downgrade", wait(), nfs.ErrTimeout)
	r.proxy.Heal()

	theirs := rival.open(f.Handle)
	lab.Eventually(t, "another node has a shared lock", func() bool { return rival.Lock(r.ctx, theirs, bytesLock(0, 0, false)) == nil })
	var err error
	lab.Eventually(t, "a write ends", func() bool {
		err = r.write(f, "not exclusive")
		return !errors.Is(err, nfs.ErrTimeout)
	})
	lab.ExpectError(t, "a write", err, nfs.ErrLockLost)
}

func TestSuccessorRepeatsAnAbandonedCreate(t *testing.T) {
	_, r := onGanesha(t, lab.GaneshaConfig{})
	keyed := nfs.WithKey(r.ctx, 1)
	ctx, cancel := context.WithCancel(keyed)
	wait := r.strand(afterServer, "OPEN", func() error {
		_, err := r.Create(ctx, r.root, "f", private)
		return err
	})
	cancel()
	lab.ExpectError(t, "the first call", wait(), context.Canceled)

	r.takeOver()
	r.Prune(keepNone, keepAll)
	made, err := r.Create(keyed, r.root, "f", private)
	lab.Check(t, err)
	r.Settle(1)
	lab.Check(t, r.Lock(r.ctx, made.File(), everything))
	r.Close(made.File())
	rival := r.rival()
	rival.awaitLocks(made.Handle, ".")
	rival.awaitClosed(made.Handle)
	lab.Eventually(t, "no record is left", func() bool { return r.records() == 0 })
}
