package fs

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

func TestRepeatedRenameIsNotLostWhileOthersUseTheDirectory(t *testing.T) {
	for _, source := range []string{"file", "file.1"} {
		simulate(t, func(t *testing.T) {
			_, a, b := twoMachines(t, nfstest.Config{})
			check(t, errors.Join(a.writeFile("file", "old"), a.writeFile("file.1", "older")))
			check(t, errors.Join(b.rename("file", "file.1"), b.writeFile("file", "new")))

			var renamed atomic.Bool
			var others sync.WaitGroup
			for range 4 {
				time.Sleep(replyDelay / 4)
				others.Go(func() {
					other, done := a.as(model.Users[1])
					defer done()
					for ; !renamed.Load(); time.Sleep(replyDelay / 10) {
						_, _ = other.refresh(a.root, 0)
					}
				})
			}
			root, done := a.as(model.User{})
			defer done()
			target, want := "file.1", "new"
			if source == target { // its lookup is sent back too, and must not be once too often
				target, want = "file.2", "old"
			}
			err := root.rename(source, target)
			renamed.Store(true)
			others.Wait()
			check(t, err)
			b.expect(target, want)
		})
	}
}
