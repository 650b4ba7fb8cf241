package nfs4

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// newBirthmark returns an access time for a new file that is all but now, and that
// no other client will pick. If the reply is lost with the session, it tells our
// file from theirs. EXCLUSIVE4_1 would too, but only by leaving nonsense in the
// times, and the SETATTR that puts them right either costs a round trip or erases
// the verifier before the reply is out.
func newBirthmark(set nfs.SetAttr) nfs.Time {
	if set.Atime != nil && !set.Atime.Now {
		return set.Atime.Time
	}
	return nfs.TimeOf(time.Now().Add(-rand.N(time.Millisecond)))
}

// bearsBirthmark allows for servers that keep times more coarsely.
func bearsBirthmark(attr nfs.Attr, mark nfs.Time) bool {
	for _, unit := range []uint32{1, 100, 1e3, 1e6, 1e9} {
		if attr.Atime == (nfs.Time{Sec: mark.Sec, Nsec: mark.Nsec / unit * unit}) {
			return true
		}
	}
	return false
}

// creation is a request that makes a name.
type creation struct {
	*request
	dir             nfs.Handle
	name            string
	birthmark       nfs.Time
	handle          *wire.GetFH
	attrs, dirAttrs *wire.GetAttr
}

// newCreation wraps op, and fills in its attributes. A repeat bears the first one's birthmark.
func (c *client) newCreation(entry *journalEntry, dir nfs.Handle, name string, op wire.Op, attrs *wire.Attrs, set nfs.SetAttr) *creation {
	n := &creation{dir: dir, name: name, birthmark: newBirthmark(set), handle: &wire.GetFH{}, attrs: getAttrs(), dirAttrs: getAttrs()}
	if entry != nil {
		c.mu.Lock()
		if entry.birthmark == (nfs.Time{}) {
			entry.birthmark = n.birthmark
		}
		n.birthmark = entry.birthmark
		c.mu.Unlock()
	}
	set.Atime = &nfs.SetTime{Time: n.birthmark}
	*attrs = attrsToSet(set)
	put := &wire.PutFH{Handle: dir}
	n.request = &request{ops: []wire.Op{put, op, n.handle, n.attrs, put, n.dirAttrs}, main: op, mutates: true, entry: entry}
	return n
}

// create runs n. If the name may have been taken by an attempt of its own, ours decides.
func (c *client) create(ctx context.Context, n *creation, change *wire.ChangeInfo, ours func(nfs.Entry) (bool, error)) (made nfs.Created, err error) {
	err = c.do(ctx, n.request)
	switch {
	case n.uncertain && errors.Is(err, nfs.ErrExist):
		var mine bool
		if made.Entry, err = c.Lookup(inspecting(ctx), n.dir, n.name); err == nil {
			mine, err = ours(made.Entry)
		}
		if isAnswer(err) || err == nil && !mine {
			err = nfs.ErrExist
		}
	case err != nil:
	case n.succeeded(n.handle):
		made.Handle, made.Dir = n.handle.Res, n.dirChange(*change, n.dirAttrs)
		made.Attr, err = c.attrAfter(ctx, n.request, n.attrs, made.Handle)
	default:
		made.Entry, err = c.Lookup(inspecting(ctx), n.dir, n.name)
	}
	return made, err
}

func (c *client) Create(ctx context.Context, dir nfs.Handle, name string, set nfs.SetAttr) (nfs.Created, error) {
	const access = nfs.ReadAccess | nfs.WriteAccess
	entry := c.entryFor(ctx)
	if entry == nil {
		entry = &journalEntry{}
	}
	c.mu.Lock()
	// A replay belongs to the open that the entry names now.
	if err := c.await(ctx, false, func() bool { return entry.slot == nil }); err != nil {
		c.mu.Unlock()
		return nfs.Created{}, err
	}
	o := c.opens[entry.open]
	if o == nil || o.closing {
		o = c.addOpen(ctx, "", access)
		entry.open = o.id
	}
	o.inherited, o.orphan = false, false
	c.mu.Unlock()

	op := o.openOp(access, wire.ClaimNull)
	op.Create, op.Mode, op.Name = true, wire.Guarded, name
	n := c.newCreation(entry, dir, name, op, &op.Attrs, set)
	n.absorb = func(status nfs.Status) {
		if status == wire.OK {
			c.absorbOpen(o, n.ops[:n.done])
		}
	}
	made, err := c.create(ctx, n, &op.Res.Change, func(found nfs.Entry) (bool, error) {
		return found.Attr.Type == nfs.Regular && bearsBirthmark(found.Attr, n.birthmark), nil
	})

	if made.Open = o.id; err != nil {
		c.Close(made.File())
		return nfs.Created{}, err
	}
	c.mu.Lock()
	found := o.handle == ""
	if found {
		o.handle = made.Handle
		c.saveOpen(o)
	}
	c.mu.Unlock()
	if found {
		// The server may still have the lost attempt's open, which only its stateid can close.
		// If this fails, the first use tries again.
		_ = c.refresh(inspecting(ctx), o)
	}
	return made, nil
}

func (c *client) Make(ctx context.Context, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	if len(what.Target) > wire.MaxName {
		return nfs.Created{}, nfs.ErrNameTooLong
	}
	op := &wire.Create{Type: what.Type, Target: what.Target, Name: name}
	n := c.newCreation(c.entryFor(ctx), dir, name, op, &op.Attrs, what.Set)
	if what.Type == nfs.Symlink {
		// Not every server sets a symlink's times, and its target is as good a mark.
		op.Attrs = attrsToSet(what.Set)
	}
	return c.create(ctx, n, &op.Res.Change, func(found nfs.Entry) (bool, error) {
		if found.Attr.Type != what.Type || what.Type != nfs.Symlink {
			return found.Attr.Type == what.Type && bearsBirthmark(found.Attr, n.birthmark), nil
		}
		target, err := c.ReadLink(inspecting(ctx), found.Handle)
		return target == what.Target, err
	})
}
