package owners_test

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/quota"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

func TestEnforcedSizeOnTwoNodes(t *testing.T) {
	for _, ownership := range []string{"emulated", "native"} {
		t.Run(ownership, func(t *testing.T) {
			s := newSite(t)
			source := s.Source(lab.RootSquash)
			controller := labclient.Dial(t, source, "")
			lab.Check(t, quota.Write(t.Context(), controller, controller.Top.Handle, quota.Size{Bytes: 10 << 20, Enforce: true}))
			a, b := s.a.Mount(t, source, "ownership="+ownership), s.b.Mount(t, source, "ownership="+ownership)
			const (
				df    = "echo $(df -B1M --output=size,used,iused . | tail -1)"
				write = "dd if=/dev/zero of=file bs=1M count=20 conv=fsync"
			)
			a.ExpectFailure(t, write, "No space left")
			a.Expect(t, df, "10 10 2")

			lab.Check(t, quota.Write(t.Context(), controller, controller.Top.Handle, quota.Size{Bytes: 30 << 20, Enforce: true}))
			awaitOutput(t, a, df, "30 10 2")
			a.Sh(t, write)
			b.Sh(t, "mkdir dir")
			awaitOutput(t, b, df, "30 20 3")
			b.ExpectFailure(t, "cp file second", "No space left")
			b.Expect(t, "rm file second; "+df, "30 0 2")
		})
	}
}

func TestTwoNodesFillAnEnforcedSizeAtOnce(t *testing.T) {
	const size, used, block = 10 << 20, 6 << 20, 64 << 10
	s := newSite(t)
	source := s.Source(lab.AllSquash)
	controller := labclient.Dial(t, source, "")
	controller.Put("old", make([]byte, used))
	lab.Check(t, quota.Write(t.Context(), controller, controller.Top.Handle, quota.Size{Bytes: size, Enforce: true}))
	controller.Put(".fusenfs/usage", fmt.Appendf(nil, `{"version":1,"used":{"bytes":%d,"inodes":2},"time":%q}`, used, time.Now().Format(time.RFC3339)))
	mounts := []*lab.Mount{s.a.Mount(t, source, ""), s.b.Mount(t, source, "")}

	var writers sync.WaitGroup
	for i, m := range mounts {
		writers.Go(func() {
			m.ExpectFailure(t, fmt.Sprintf("dd if=/dev/zero of=new%d bs=%d count=1000", i, block), "No space left")
		})
	}
	writers.Wait()
	total := used + controller.Find("new0").Attr.Size + controller.Find("new1").Attr.Size
	t.Logf("the volume holds %d bytes, with a size of %d", total, size)
	if total < size || total-size > size-used {
		t.Errorf("the volume holds %d bytes: want its size of %d, and at most the room of %d once more", total, size, size-used)
	}
	for _, m := range mounts {
		m.ExpectFailure(t, "echo more >> old", "No space left")
	}
}

// The kernel sends a RELEASE after close has returned, and the removal and the next write can overtake it.
func TestAFullClaimHasRoomAsSoonAsAFileIsRemoved(t *testing.T) {
	s := newSite(t)
	source := s.Source(lab.AllSquash)
	controller := labclient.Dial(t, source, "")
	lab.Check(t, quota.Write(t.Context(), controller, controller.Top.Handle, quota.Size{Bytes: 4096, Enforce: true}))
	refill.Run(t, s.a.Mount(t, source, "").As(0, 0), 500**scale)
}

var refill = lab.NewFunc(func(rounds int) (lab.None, error) {
	for round := range rounds {
		if err := errors.Join(os.WriteFile("file", make([]byte, 4096), 0o644), os.Remove("file")); err != nil {
			return lab.None{}, fmt.Errorf("round %d: %w", round, err)
		}
	}
	return lab.None{}, nil
})
