package tree

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"sync"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

// meddled runs a function after each listing, which may change the directory or fail the call.
type meddled struct {
	nfs.Client
	listed func(dir nfs.Handle) error
}

func (m meddled) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	page, err := m.Client.ReadDir(ctx, dir, from)
	return page, errors.Join(err, m.listed(dir))
}

func TestCopyOfAChangingVolume(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	lab.Run(t, "bash", "-ec", `cd "$0"; mkdir -p from/dir/gone; echo old >from/dir/file; echo newer >draft`, g.Path(lab.NoSquash))
	c := labclient.Dial(t, g.Source(lab.NoSquash), "ownership=native,vers=3")
	dir := c.Find("from/dir").Handle
	copyTo := func(name string, meddle func() error) (string, error) {
		from := volumeAt(c, c.Find("from"))
		from.Client = meddled{c.Client, func(listed nfs.Handle) error {
			if listed != dir {
				return nil
			}
			return meddle()
		}}
		if _, err := Copy(t.Context(), from, volumeAt(c, c.Mkdir(name))); err != nil {
			return "", err
		}
		data, err := os.ReadFile(g.Path(lab.NoSquash, name, "dir/file"))
		return string(data), err
	}

	failure := error(nfs.ErrNoEnt)
	got, err := copyTo("once", func() (err error) {
		err, failure = failure, nil
		return err
	})
	if got != "old\n" || err != nil {
		t.Errorf("after one failed listing of a directory that is still there: %q, %v", got, err)
	}
	if _, err := copyTo("always", func() error { return nfs.ErrStale }); !errors.Is(err, nfs.ErrStale) {
		t.Errorf("with a directory that cannot be listed: %v", err)
	}

	got, err = copyTo("replaced", sync.OnceValue(func() error {
		_, _, renamed := c.Rename(t.Context(), c.Top.Handle, "draft", dir, "file")
		_, removed := c.RemoveDir(t.Context(), dir, "gone")
		return errors.Join(renamed, removed)
	}))
	if got != "newer\n" || err != nil {
		t.Errorf("a file that was replaced by a rename: %q, %v", got, err)
	}
}

// awaited holds back the listing of one directory until release is closed.
type awaited struct {
	nfs.Client
	dir     nfs.Handle
	release chan struct{}
}

func (a awaited) ReadDir(ctx context.Context, dir nfs.Handle, from nfs.Cursor) (nfs.DirPage, error) {
	if dir == a.dir {
		select {
		case <-a.release:
		case <-ctx.Done():
		}
	}
	return a.Client.ReadDir(ctx, dir, from)
}

func TestCopyLinksNoFileToAnEarlierOneWithItsID(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	lab.Run(t, "bash", "-ec", `cd "$0"; mkdir -p from/late; echo old >from/one; ln from/one from/two`, g.Path(lab.NoSquash))
	c := labclient.Dial(t, g.Source(lab.NoSquash), "ownership=native,vers=3")
	from, to, id := volumeAt(c, c.Find("from")), volumeAt(c, c.Mkdir("to")), c.Find("from/one").Attr.FileID
	late := awaited{c.Client, c.Find("from/late").Handle, make(chan struct{})}
	from.Client = late
	copying := lab.Go(func() error {
		_, err := Copy(t.Context(), from, to)
		return err
	})
	// Made later, the directory's copy could be the one to get the freed id.
	lab.Eventually(t, "both names and the directory are copied", func() bool {
		_, err := os.Stat(g.Path(lab.NoSquash, "to/late"))
		return err == nil && lab.Run(t, "find", g.Path(lab.NoSquash, "to"), "-type", "f", "-links", "2") != ""
	})

	c.Delete("from/one")
	c.Delete("from/two")
	var reused nfs.Entry
	lab.Eventually(t, "the file id is used again", func() bool {
		reused = c.Put("from/late/"+rand.Text(), []byte("new"))
		return reused.Attr.FileID == id
	})
	_, _, err := c.Link(t.Context(), reused.Handle, late.dir, "link")
	lab.Check(t, err)
	close(late.release)
	lab.Check(t, copying.Wait(t))
	if got := lab.Run(t, "sh", "-ec", `cd "$0"; cat one late/link; stat -c ' %h' late/link`, g.Path(lab.NoSquash, "to")); got != "old\nnew 2" {
		t.Errorf("the copy has %q", got)
	}
}
