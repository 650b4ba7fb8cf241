package nfstest_test

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

func (m *mount) attr() nfs.Attr {
	m.t.Helper()
	attr, err := m.GetAttr(m.t.Context(), m.file.Handle)
	expectError(m.t, err, nil)
	return attr
}

func TestCoarseClockHidesChangesOnlyFromV3(t *testing.T) {
	for version, hidden := range map[options.Version]bool{options.V3: true, options.V42: false} {
		config := nfstest.Config{Info: nfs.Info{Version: version}, ClockOffset: -time.Hour, ClockGranularity: time.Second}
		bubble(t, config, func(t *testing.T, _ *nfstest.Server, a *mount) {
			before := a.attr()
			expect(t, "the ctime", before.Ctime, nfs.TimeOf(time.Now().Add(-time.Hour)))
			time.Sleep(time.Second / 2)
			expectError(t, a.write(0, "one", true), nil)
			expect(t, "a change within the tick being hidden", a.attr().Change == before.Change, hidden)
			time.Sleep(time.Second / 2)
			expectError(t, a.write(0, "two", true), nil)
			expect(t, "a later change being hidden", a.attr().Change == before.Change, false)
		})
	}
}

func TestFileIDIsReusedAfterTheLastClose(t *testing.T) {
	bubble(t, nfstest.Config{ReuseFileIDs: true}, func(t *testing.T, server *nfstest.Server, a *mount) {
		_, err := a.Remove(t.Context(), a.root, "a")
		expectError(t, err, nil)
		id := a.attr().FileID
		a.Close(a.file)
		expect(t, "the next file's id", dial(t, server, nfs.Config{ClientName: "b"}).attr().FileID, id)
		_, err = a.GetAttr(t.Context(), a.file.Handle)
		expectError(t, err, nfs.ErrStale)
	})
}

func TestSquash(t *testing.T) {
	const nobody = nfstest.Nobody
	for squash, want := range map[nfstest.Squash][2]uint32{
		nfstest.NoSquash: {0, 7}, nfstest.RootSquash: {nobody, 7}, nfstest.AllSquash: {nobody, nobody},
	} {
		bubble(t, nfstest.Config{Squash: squash}, func(t *testing.T, server *nfstest.Server, root *mount) {
			user := dial(t, server, nfs.Config{ClientName: "b", Cred: auth.Cred{UID: 7}})
			expect(t, "the owners", [2]uint32{root.attr().UID, user.attr().UID}, want)
			_, err := server.Local().SetAttr(t.Context(), nfs.File{Handle: user.file.Handle}, nfs.SetAttr{UID: new(uint32(8))})
			expectError(t, err, nil)
		})
	}
}

func TestFullShare(t *testing.T) {
	bubble(t, nfstest.Config{Capacity: 8192, MaxFiles: 2}, func(t *testing.T, server *nfstest.Server, a *mount) {
		expectError(t, a.mkdir(t.Context(), "third"), nfs.ErrNoSpc)
		expectError(t, errors.Join(a.write(0, "x", true), a.write(1<<30, "x", false)), nil)
		expectError(t, a.write(4096, "x", false), nfs.ErrNoSpc)
		expectError(t, a.write(1, "in place", true), nil)
		server.Crash()
		space, err := a.StatFS(t.Context(), a.root)
		expectError(t, err, nil)
		expect(t, "the free bytes", space.FreeBytes, 4096)
		server.SetCapacity(0)
		expectError(t, a.write(4096, "x", false), nfs.ErrNoSpc)
	})
}

func TestHandlesAndBirthTimes(t *testing.T) {
	for _, on := range []bool{false, true} {
		bubble(t, nfstest.Config{HandlesHoldFileID: on, NoBirthTimes: on}, func(t *testing.T, _ *nfstest.Server, a *mount) {
			id := binary.LittleEndian.AppendUint32(nil, uint32(a.attr().FileID))
			expect(t, "the handle holding the id", strings.Contains(string(a.file.Handle), string(id)), on)
			expect(t, "the birth time being zero", a.attr().Birth == nfs.Time{}, on)
		})
	}
}

func TestRerunWriteUndoesALaterOne(t *testing.T) {
	for _, rerun := range []bool{false, true} {
		for _, op := range []nfstest.Op{nfstest.OpWrite, nfstest.OpMake} {
			bubble(t, nfstest.Config{RerunWrites: rerun}, func(t *testing.T, server *nfstest.Server, a *mount) {
				file := nfs.File{Handle: a.file.Handle}
				server.Intercept(nfstest.OnReply(nfstest.Calls("a", op).Once(), func(ctx context.Context) error {
					_, err := server.Local().Write(ctx, file, nfs.Write{Data: []byte("b")})
					return cmp.Or(err, nfstest.ErrLost)
				}))
				if op == nfstest.OpWrite {
					expectError(t, a.write(0, "a", true), nil)
				} else {
					first := &nfs.FirstWrite{File: file.Handle, Data: []byte("a")}
					expectError(t, a.mkdir(nfs.WithPiggyback(t.Context(), nfs.Piggyback{First: first}), "d"), nil)
				}
				buf := make([]byte, 1)
				_, _, err := a.Read(t.Context(), file, 0, buf)
				expectError(t, err, nil)
				expect(t, "the first write being last", string(buf) == "a", rerun)
			})
		}
	}
}

func TestFewOperationsMakeStepsCallsOfTheirOwn(t *testing.T) {
	bubble(t, nfstest.Config{FewOperations: true}, func(t *testing.T, server *nfstest.Server, a *mount) {
		p := nfs.Piggyback{
			Expect: []nfs.Expectation{{Dir: a.root, Name: "a", File: a.file.Handle, FileID: a.attr().FileID}, {IfFree: true}},
			First:  &nfs.FirstWrite{File: a.file.Handle, Data: []byte("a")},
		}
		server.TakeCounts()
		expectError(t, a.mkdir(nfs.WithPiggyback(t.Context(), p), "d"), nil)
		expect(t, "the calls", fmt.Sprint(server.TakeCounts()), "map[Lookup:1 Make:1 Write:1]")
	})
}
