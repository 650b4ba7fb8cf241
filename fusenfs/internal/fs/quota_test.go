package fs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/quota"
)

const claimSize = 1000

// fullClaim has the files "kept" and "name", of half the size each, and an empty "other". Its first walk is over.
func fullClaim(t *testing.T, version options.Version) (*nfstest.Server, *machine) {
	server := nfstest.NewServer(nfstest.Config{Info: nfs.Info{Version: version}})
	root, err := server.Local().Root(t.Context())
	check(t, err)
	check(t, quota.Write(t.Context(), server.Local(), root.Handle, quota.Size{Bytes: claimSize, Enforce: true}))
	m, half := mount(t, server, "a"), strings.Repeat("x", claimSize/2)
	time.Sleep(time.Minute)
	check(t, errors.Join(m.writeFile("kept", half), m.writeFile("name", half), m.writeFile("other", "")))
	time.Sleep(time.Minute)
	return server, m
}

var removals = map[string]func(*machine) error{
	"unlink":      func(m *machine) error { return m.unlink("name") },
	"rename over": func(m *machine) error { return m.rename("other", "name") },
}

func TestTheSpaceOfAClosedAndRemovedFileIsFreeBeforeItsRelease(t *testing.T) {
	for name, remove := range removals {
		for how, grow := range map[string]func(*descriptor) error{
			"write":    func(d *descriptor) error { return d.write(0, make([]byte, claimSize/2)) },
			"truncate": func(d *descriptor) error { return d.truncate(claimSize / 2) },
		} {
			for _, late := range []time.Duration{0, 500 * time.Millisecond} {
				t.Run(fmt.Sprint(name, "/", how, "/", late), func(t *testing.T) {
					simulate(t, func(t *testing.T) {
						server, m := fullClaim(t, options.V42)
						old, next := mustOpen(t, m, "name", syscall.O_RDWR), mustOpen(t, m, "next", syscall.O_CREAT|syscall.O_WRONLY)
						check(t, errors.Join(old.flush(), remove(m)))
						server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRemove), sleepFor(5*time.Second)))
						released := make(chan error, 1)
						time.AfterFunc(late, func() { released <- old.release() })
						check(t, errors.Join(grow(next), next.close(), <-released))
					})
				})
			}
		}
	}
}

func TestARemovedFileThatStaysOpenKeepsItsSpace(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, m := fullClaim(t, options.V42)
		old, next := mustOpen(t, m, "name", syscall.O_RDWR), mustOpen(t, m, "next", syscall.O_CREAT|syscall.O_WRONLY)
		expectRefusal := func(within time.Duration) {
			t.Helper()
			began := time.Now()
			if err := next.write(0, []byte("x")); !errors.Is(err, syscall.ENOSPC) || time.Since(began) > within+time.Millisecond {
				t.Errorf("a write returned %v after %v", err, time.Since(began))
			}
		}
		check(t, m.unlink("name"))
		expectRefusal(0)
		check(t, old.flush())
		expectRefusal(coherence.Transit)
		expectRefusal(0)
		check(t, errors.Join(old.close(), next.close()))
	})
}

func expectFree(t *testing.T, m *machine, want ...uint64) {
	t.Helper()
	time.Sleep(15 * time.Second)
	if usage, err := m.plugin.fs.Usage(t.Context()); err != nil || !slices.Contains(want, usage.FreeBytes) {
		t.Errorf("%d bytes are free, %v; want %d", usage.FreeBytes, err, want)
	}
}

// The plugin is killed after each change on the server in turn, and at last just before its answer to the kernel.
func TestAReplayedRemovalFreesItsSpaceOnce(t *testing.T) {
	const mostChanges = 3
	for name, remove := range removals {
		for _, version := range []options.Version{options.V3, options.V42} {
			for _, closed := range []string{"before", "during", "after"} {
				for step := range int32(mostChanges + 1) {
					t.Run(fmt.Sprint(name, "/", version, "/closed ", closed, "/", step), func(t *testing.T) {
						simulate(t, func(t *testing.T) { killRemoval(t, remove, version, closed, step) })
					})
				}
			}
		}
	}
}

func killRemoval(t *testing.T, remove func(*machine) error, version options.Version, closed string, step int32) {
	server, m := fullClaim(t, version)
	d, want := mustOpen(t, m, "name", syscall.O_RDONLY), []uint64{claimSize / 2}
	switch closed {
	case "before":
		check(t, d.close())
	case "during":
		server.Intercept(nfstest.OnRequest(nfstest.Calls("a", nfstest.OpRename).Once(), func(context.Context) error { return d.close() }))
	}
	var calls atomic.Int32
	var inTrash atomic.Bool
	changes := nfstest.Calls("a", nfstest.OpRename, nfstest.OpRemove, nfstest.OpLink)
	letGo := server.Intercept(nfstest.OnReply(func(c nfstest.Call) bool {
		held := changes(c) && calls.Add(1) == step+1
		inTrash.CompareAndSwap(false, held && strings.HasPrefix(c.Name, ".nfs") && c.Op == nfstest.OpRemove)
		return held
	}, nfstest.Hold(nil)))
	m.holdsRemovals.Store(true)
	outcome := make(chan error, 1)
	go func() { outcome <- remove(m) }()
	time.Sleep(15 * time.Second) // for the counter to be written
	m.holdsRemovals.Store(false)
	letGo()
	m.killAndResume()
	if check(t, <-outcome); closed == "after" {
		check(t, d.close())
	}
	if inTrash.Load() {
		want = append(want, 0) // like the rest of a killed mount's last changes, that is left to the next walk
	}
	expectFree(t, m, want...)
}

func TestAReplayWithNoRecordDoesNotFreeTheFileThatHasTheNameSince(t *testing.T) {
	simulate(t, func(t *testing.T) {
		server, a := fullClaim(t, options.V42)
		a.holdsRemovals.Store(true)
		outcome := make(chan error, 1)
		go func() { outcome <- a.unlink("name") }()
		time.Sleep(15 * time.Second)
		check(t, mount(t, server, "b").writeFile("name", strings.Repeat("x", claimSize/2)))
		for record := range a.config.State.Records(departureKind) { // release 0.1.0 writes none
			record.Free()
		}
		a.holdsRemovals.Store(false)
		a.killAndResume()
		check(t, <-outcome)
		expectFree(t, a, 0)
	})
}

func TestTruncateOfAClosedFileLooksForRoom(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, b.writeFile("file", "text"))
		check(t, a.existing("file", func(file *inode) error {
			return a.setattr(file, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE, Size: 6})
		}))
		b.expect("file", "text\x00\x00")
	})
}
