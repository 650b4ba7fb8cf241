package owners

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

// replace removes a file with no tombstone, and makes another with its id.
func (n node) replace(name string) nfs.Entry {
	n.t.Helper()
	id := n.Find(name).Attr.FileID
	n.Delete(name)
	var file nfs.Entry
	var fresh string
	// A file with another id stays, or it would be given that one again.
	lab.Eventually(n.t, "the file id is used again", func() bool {
		fresh = rand.Text()
		file = n.Put(fresh, nil)
		return file.Attr.FileID == id
	})
	_, _, err := n.Rename(n.t.Context(), n.Top.Handle, fresh, n.Top.Handle, name)
	lab.Check(n.t, err)
	return file
}

func TestRecordOfAnEarlierFile(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a, b := openNode(t, g.Source(lab.AllSquash), "vers=3"), openNode(t, g.Source(lab.AllSquash), "vers=3")
	a.create("file", ownership.Owner{UID: 5, GID: 5, Mode: 0o4777})
	a.replace("file")
	b.expect("file", ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
	a.set(a.replace("file"), ownership.Change{UID: new(uint32(7))})
	b.expect("file", ownership.Owner{UID: 7, GID: 0, Mode: 0o644})
}

func TestEraEndsUnderAMount(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
	a := openNode(t, g.Source(lab.AllSquash), "vers=3")
	a.create("file", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	bare := a.Put("bare", nil)
	a.expect("file", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	g.ChangeFSID()
	if o, err := a.table.Owner(t.Context(), ownership.File{Entry: a.Find("file")}, time.Time{}); err != nil || o.Owner != (ownership.Owner{UID: 4, GID: 4, Mode: 0o600}) {
		t.Errorf("from the cached page: %+v, %v", o, err)
	}
	_, err := a.table.Set(t.Context(), ownership.File{Entry: bare}, ownership.Change{UID: new(uint32(5))})
	lab.ExpectError(t, "a chown by a handle of the former era", err, nfs.ErrStale)
	a.set(a.Find("bare"), ownership.Change{UID: new(uint32(5))})
	a.create("later", ownership.Owner{UID: 6, GID: 6, Mode: 0o600})
	b := openNode(t, g.Source(lab.AllSquash), "vers=3")
	b.expect("bare", ownership.Owner{UID: 5, Mode: 0o644})
	b.expect("later", ownership.Owner{UID: 6, GID: 6, Mode: 0o600})
}

// forgetful gives a file another handle once it is renamed, as an export with subtree_check does.
type forgetful struct {
	nfs.Client
	renamed string
}

func (c *forgetful) Rename(ctx context.Context, from nfs.Handle, name string, to nfs.Handle, newName string) (_, _ nfs.DirChange, _ error) {
	c.renamed = newName
	return c.Client.Rename(ctx, from, name, to, newName)
}

func (c *forgetful) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	entry, err := c.Client.Lookup(ctx, dir, name)
	if name == c.renamed {
		entry.Handle += "moved"
	}
	return entry, err
}

// GetAttr accepts the handle that the file has until it is moved.
func (c *forgetful) GetAttr(ctx context.Context, h nfs.Handle) (nfs.Attr, error) {
	return c.Client.GetAttr(ctx, nfs.Handle(strings.TrimSuffix(string(h), "before the move")))
}

func TestHandlesThatChangeAreNotCompared(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "vers=3")
	config := configOf(c)
	config.Client = &forgetful{Client: c.Client}
	table, err := Open(t.Context(), config, c.Top)
	lab.Check(t, err)
	defer table.Close()
	file := c.Put("file", nil)
	file.Handle += "before the move"
	lab.Check(t, errors.Join(give(table, file, ownership.Owner{UID: 4, GID: 4, Mode: 0o600}), table.Flush(t.Context())))
	openNode(t, g.Source(lab.AllSquash), "vers=3").expect("file", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})

	if builtOnFileID(nfs.Entry{Handle: "\x00\x00\x00\x07", Attr: nfs.Attr{FileID: 1234}}) {
		t.Error("a handle without the file id counts as permanent")
	}
}
