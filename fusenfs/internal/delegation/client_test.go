package delegation

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

type rig struct {
	*Client
	t      *testing.T
	server *nfstest.Server
	local  nfs.Client
	root   nfs.Handle
}

func simulate(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		server := nfstest.NewServer(nfstest.Config{Delegations: true, Info: nfs.Info{Xattrs: true}})
		client := server.Dial(nfs.Config{ClientName: "holder", Callbacks: true})
		defer client.Detach()
		r := &rig{Client: New(t.Context(), client, budget.New(64<<20).Open(func() {})), t: t, server: server, local: server.Local()}
		root, err := r.Root(t.Context())
		r.check(err)
		r.root = root.Handle
		test(r)
	})
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// plant makes a file that holds its name.
func (r *rig) plant(name string) nfs.Expectation {
	made, err := r.local.Create(r.t.Context(), r.root, name, nfs.SetAttr{Mode: new(uint32(0o644))})
	r.check(err)
	_, err = r.local.Write(r.t.Context(), made.File(), nfs.Write{Data: []byte(name), Stable: true})
	r.check(err)
	r.local.Close(made.File())
	return nfs.Expectation{Dir: r.root, Name: name, File: made.Handle, FileID: made.Attr.FileID}
}

// read opens and closes a file, and returns what came with the open.
func (r *rig) read(ctx context.Context, name nfs.Expectation) (string, error) {
	steps := nfs.Piggyback{Expect: []nfs.Expectation{name}, Contents: &nfs.Contents{Limit: 4096}}
	f, _, err := r.Open(nfs.WithPiggyback(ctx, steps), nfs.File{Handle: name.File}, nfs.ReadAccess)
	r.Close(f)
	return string(steps.Contents.Data), err
}

func (r *rig) opensWithNoCall(ctx context.Context, name nfs.Expectation) bool {
	r.server.TakeCounts()
	_, err := r.read(ctx, name)
	return err == nil && r.server.TakeCounts()[nfstest.OpOpen] == 0
}

func (r *rig) delegated(name string) nfs.Expectation {
	r.t.Helper()
	planted := r.plant(name)
	if r.opensWithNoCall(r.t.Context(), planted) || !r.opensWithNoCall(r.t.Context(), planted) {
		r.t.Fatalf("%s is not delegated", name)
	}
	return planted
}

func second[A any](_ A, err error) error        { return err }
func third[A, B any](_ A, _ B, err error) error { return err }

// ownChanges are by the method or the step that makes them.
var ownChanges = map[string]func(ctx context.Context, r *rig, f nfs.File) error{
	"Open":    func(ctx context.Context, r *rig, f nfs.File) error { return third(r.Open(ctx, f, nfs.WriteAccess)) },
	"SetAttr": func(ctx context.Context, r *rig, f nfs.File) error { return second(r.SetAttr(ctx, f, nfs.SetAttr{})) },
	"Write":   func(ctx context.Context, r *rig, f nfs.File) error { return second(r.Write(ctx, f, nfs.Write{})) },
	"FollowUp": func(ctx context.Context, r *rig, f nfs.File) error {
		ctx = nfs.WithPiggyback(ctx, nfs.Piggyback{FollowUp: &nfs.FollowUp{File: f.Handle}})
		return second(r.Write(ctx, nfs.File{Handle: r.plant("table").File}, nfs.Write{Stable: true}))
	},
	"Allocate":    func(ctx context.Context, r *rig, f nfs.File) error { return second(r.Allocate(ctx, f, 0, 9)) },
	"Deallocate":  func(ctx context.Context, r *rig, f nfs.File) error { return second(r.Deallocate(ctx, f, 0, 9)) },
	"Copy":        func(ctx context.Context, r *rig, f nfs.File) error { return second(r.Copy(ctx, f, 0, f, 9, 1)) },
	"Lock":        func(ctx context.Context, r *rig, f nfs.File) error { return r.Lock(ctx, f, nfs.Lock{Owner: 1}) },
	"SetXattr":    func(ctx context.Context, r *rig, f nfs.File) error { return r.SetXattr(ctx, f.Handle, "a", nil, 0) },
	"RemoveXattr": func(ctx context.Context, r *rig, f nfs.File) error { return r.RemoveXattr(ctx, f.Handle, "a") },
	"Link":        func(ctx context.Context, r *rig, f nfs.File) error { return third(r.Link(ctx, f.Handle, r.root, "b")) },
	"Remove":      func(ctx context.Context, r *rig, _ nfs.File) error { return second(r.Remove(ctx, r.root, "FILE")) },
	"RemoveDir":   func(ctx context.Context, r *rig, _ nfs.File) error { return second(r.RemoveDir(ctx, r.root, "file")) },
	"Rename": func(ctx context.Context, r *rig, _ nfs.File) error {
		return third(r.Rename(ctx, r.root, "b", r.root, "file"))
	},
}

// Client embeds the one that it wraps, so a new call that changes files would pass it unnoticed.
func TestEveryCallIsKnownToChangeAFileOrNot(t *testing.T) {
	harmless := strings.Fields(`Root Info StatFS Outage Settle Prune Shutdown Detach GetAttr Lookup ReadDir ReadLink Create Make
		Close Read Borrow Commit Seek Unlock TestLock GetXattr ListXattrs Expect Peek Contents Xattrs Delegate
		First`) // which writes only in .fusenfs, where no program opens a file
	var names []string
	for method := range reflect.TypeFor[nfs.Client]().Methods() {
		names = append(names, method.Name)
	}
	for step := range reflect.TypeFor[nfs.Piggyback]().Fields() {
		names = append(names, step.Name)
	}
	for _, name := range names {
		if ownChanges[name] == nil && !slices.Contains(harmless, name) {
			t.Errorf("if %s can change a file, changes.go must end its delegation", name)
		}
	}
}

// Even one that fails may have taken effect.
func TestOwnChangesEndADelegationWheneverItIsGranted(t *testing.T) {
	for method, change := range ownChanges {
		for _, when := range []string{"before", "during the change", "and answered after it"} {
			simulate(t, func(r *rig) {
				ctx, name, release := r.t.Context(), r.plant("file"), make(chan struct{})
				isRead := func(call nfstest.Call) bool { return call.Op == nfstest.OpOpen }
				read := func() { _, _ = r.read(ctx, name) }
				run := func() { _ = change(ctx, r, nfs.File{Handle: name.File}) }
				switch when {
				case "before":
					read()
					run()
				case "during the change":
					r.server.Intercept(nfstest.OnRequest(nfstest.Calls("holder").Once(), nfstest.Hold(release)))
					go run()
					synctest.Wait()
					read()
				default:
					r.server.Intercept(nfstest.OnReply(nfstest.Match(isRead).Once(), nfstest.Hold(release)))
					go read()
					synctest.Wait()
					run()
				}
				close(release)
				if synctest.Wait(); r.opensWithNoCall(ctx, name) {
					t.Errorf("%s leaves a delegation that was granted %s", method, when)
				}
			})
		}
	}
}

func TestOnlyWhatTheServerHasCheckedIsAnswered(t *testing.T) {
	simulate(t, func(r *rig) {
		ctx, name := r.t.Context(), r.delegated("file")
		if r.opensWithNoCall(auth.WithCred(ctx, auth.Cred{UID: 7}), name) {
			t.Error("another user's open was not put to the server")
		}
		name.Name = "File"
		if _, err := r.read(ctx, name); !errors.Is(err, nfs.ErrUnexpected) {
			t.Errorf("an open under another name gave %v", err)
		}
		if _, err := r.Lookup(ctx, r.root, "File"); !errors.Is(err, nfs.ErrNoEnt) {
			t.Errorf("a lookup in another case gave %v", err)
		}
		linked := r.plant("linked")
		r.check(third(r.local.Link(ctx, linked.File, r.root, "link")))
		if r.check(second(r.read(ctx, linked))); r.opensWithNoCall(ctx, linked) {
			t.Error("a file with two names is delegated")
		}
	})
}

// The recall is all that shows of a chown whose node died before it could move the ctime.
func TestTheOpenAfterARecallReadsTheOwnersRecord(t *testing.T) {
	simulate(t, func(r *rig) {
		ctx, name, table := r.t.Context(), r.delegated("file"), r.plant("table")
		r.check(second(r.local.SetAttr(ctx, nfs.File{Handle: name.File}, nfs.SetAttr{})))
		open := func() (nfs.Piggyback, error) {
			steps := nfs.Piggyback{Expect: []nfs.Expectation{name}, Contents: &nfs.Contents{Limit: 4096}, Peek: &nfs.Peek{File: table.File, Data: make([]byte, 4)}}
			return steps, third(r.Open(nfs.WithPiggyback(ctx, steps), nfs.File{Handle: name.File}, nfs.ReadAccess))
		}
		mend := r.server.Intercept(func(context.Context, nfstest.Call, func() error) error { return nfs.ErrTimeout })
		if _, err := open(); err == nil {
			r.t.Fatal("the open that was to fail has succeeded")
		}
		mend()
		for _, first := range []bool{true, false} {
			steps, err := open()
			r.check(err)
			if steps.Peek.Done != first || steps.Contents.Done == first {
				t.Errorf("first=%v: the record was read: %v, and the data: %v", first, steps.Peek.Done, steps.Contents.Done)
			}
		}
	})
}

func TestDelegationsAreBoundedAndGiveTheirRoomBack(t *testing.T) {
	simulate(t, func(r *rig) {
		ctx, first := r.t.Context(), r.delegated("first")
		var names []nfs.Expectation
		for i := range mostFiles + 10 {
			names = append(names, r.plant(fmt.Sprint(i)))
		}
		for page := (nfs.DirPage{}); !page.EOF; {
			var err error
			page, err = r.ReadDir(ctx, r.root, page.Next)
			r.check(err)
		}
		for _, name := range slices.Concat(names[:100], names[200:], names[150:200]) {
			if data, err := r.read(ctx, name); data != name.Name {
				t.Fatalf("%s reads %q, %v", name.Name, data, err)
			}
		}
		r.check(second(r.read(ctx, r.plant("last"))))
		for _, name := range names[100:150] {
			r.check(second(r.read(ctx, name)))
		}
		if r.count != mostFiles || !r.opensWithNoCall(ctx, first) {
			t.Errorf("%d files are delegated, or the first has made way", r.count)
		}
		time.Sleep(idleStay + 2*tidyInterval)
		if r.data.Peak(); r.data.Peak() != 0 {
			t.Errorf("%d bytes stay charged", r.data.Peak())
		}
	})
}

func TestAFileIsNotAskedForJustAfterItsAttributesWereSet(t *testing.T) {
	simulate(t, func(r *rig) {
		ctx, name := r.t.Context(), r.plant("file")
		r.check(second(r.SetAttr(ctx, nfs.File{Handle: name.File}, nfs.SetAttr{Mtime: &nfs.SetTime{Now: true}})))
		for _, want := range []bool{false, true} {
			_, err := r.read(ctx, name)
			if r.check(err); r.opensWithNoCall(ctx, name) != want {
				t.Errorf("the file is delegated: %v", !want)
			}
			time.Sleep(settingPause)
		}
	})
}
