package server_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

// dropJournal stops the disk without committing its journal, which lab's PowerCut would do.
func dropJournal(t *testing.T, disk *lab.Disk) {
	const shutdown, noLogFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN
	dir, err := os.Open(disk.Dir)
	lab.Check(t, err)
	defer dir.Close()
	lab.Check(t, unix.IoctlSetPointerInt(int(dir.Fd()), shutdown, noLogFlush))
}

func TestWhatWasAcknowledgedSurvivesAPowerCut(t *testing.T) {
	t.Parallel()
	ctx, b := t.Context(), lab.StartBuiltin(t, lab.BuiltinConfig{DiskSize: 64 << 20})
	client, root := dial(t, b)

	// survives cuts the power straight after a call, so that no later fsync can cover for it.
	survives := func(err error, condition string) {
		t.Helper()
		lab.Check(t, err)
		b.Kill()
		dropJournal(t, b.Disk)
		b.Disk.PowerCut()
		lab.Run(t, "bash", "-ec", `cd "$1"; `+condition, "bash", b.Dir)
		b.Start()
	}
	mode := func(bits uint32) nfs.SetAttr { return nfs.SetAttr{Mode: &bits} }

	dir, err := client.Make(ctx, root.Handle, "d", nfs.Object{Type: nfs.Directory, Set: mode(0o755)})
	survives(err, "test -d d")
	created, err := client.Create(ctx, dir.Handle, "f", mode(0o644))
	survives(err, "test -f d/f")
	file := nfs.File{Handle: created.Handle}
	_, err = client.Write(ctx, file, nfs.Write{Data: []byte("stable"), Stable: true})
	survives(err, `test "$(cat d/f)" = stable`)
	_, err = client.Write(ctx, file, nfs.Write{Offset: 6, Data: []byte("committed")})
	lab.Check(t, err)
	_, err = client.Commit(ctx, file)
	survives(err, `test "$(cat d/f)" = stablecommitted`)
	_, err = client.SetAttr(ctx, file, mode(0o600))
	survives(err, `test "$(stat -c %a d/f)" = 600`)
	link, err := client.Make(ctx, dir.Handle, "s", nfs.Object{Type: nfs.Symlink, Target: "f"})
	survives(err, "test -L d/s")
	_, err = client.SetAttr(ctx, nfs.File{Handle: link.Handle}, nfs.SetAttr{Mtime: &nfs.SetTime{Time: nfs.Time{Sec: 1000}}})
	survives(err, `test "$(stat -c %Y d/s)" = 1000`)
	_, _, err = client.Link(ctx, file.Handle, root.Handle, "g")
	survives(err, "test g -ef d/f")
	_, _, err = client.Rename(ctx, root.Handle, "g", dir.Handle, "h")
	survives(err, "test ! -e g -a -f d/h")
	_, err = client.Remove(ctx, dir.Handle, "h")
	survives(err, "test ! -e d/h")

	// The cut must really lose things. The journal's own timer may save one, hence the retry.
	lab.Eventually(t, "a cut loses a directory that nobody synced", func() bool {
		b.Kill()
		unsynced, err := os.MkdirTemp(b.Dir, "")
		survives(err, "true")
		_, err = os.Stat(unsynced)
		return os.IsNotExist(err)
	})
}
