package delegation

import (
	"context"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Linux's server recalls no delegation for its holder's own change. So each call that changes a file ends
// its delegation here: before it is sent, and again afterwards, since one may have been granted in between.

//revive:disable:exported // nfs.Client describes them

// change ends the delegations of those files, and of any that ctx's steps name. again does so once more.
func (c *Client) change(ctx context.Context, keys ...key) (again func()) {
	steps, _ := nfs.TakePiggyback(ctx)
	for _, e := range steps.Expect {
		if e.Name != "" {
			keys = append(keys, byHandle(e.File), byID(e.FileID))
		}
	}
	if steps.First != nil {
		keys = append(keys, byHandle(steps.First.File))
	}
	if steps.FollowUp != nil {
		keys = append(keys, byHandle(steps.FollowUp.File))
	}
	c.changed(keys...)
	return func() { c.changed(keys...) }
}

func (c *Client) changed(keys ...key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, k := range keys {
		if f := c.files[k]; f != nil {
			c.dropChanged(f)
		}
	}
}

// changedAs finds a file that was changed through another of its handles.
func (c *Client) changedAs(attr nfs.Attr, err error) (nfs.Attr, error) {
	if err == nil {
		c.changed(byID(attr.FileID))
	}
	return attr, err
}

func (c *Client) openToWrite(ctx context.Context, f nfs.File, access nfs.Access) (nfs.File, nfs.Attr, error) {
	defer c.change(ctx, byHandle(f.Handle))()
	opened, attr, err := c.Client.Open(ctx, f, access)
	attr, err = c.changedAs(attr, err)
	return opened, attr, err
}

func (c *Client) SetAttr(ctx context.Context, f nfs.File, set nfs.SetAttr) (nfs.Attr, error) {
	defer c.change(ctx, byHandle(f.Handle))()
	defer c.noteSet(f.Handle)
	return c.changedAs(c.Client.SetAttr(ctx, f, set))
}

func (c *Client) noteSet(h nfs.Handle) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastSet, c.lastSetAt = h, time.Now()
}

func (c *Client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	defer c.change(ctx, byHandle(f.Handle))()
	written, err := c.Client.Write(ctx, f, w)
	if written.Attr != nil {
		c.changed(byID(written.Attr.FileID))
	}
	return written, err
}

func (c *Client) Allocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	defer c.change(ctx, byHandle(f.Handle))()
	return c.changedAs(c.Client.Allocate(ctx, f, offset, length))
}

func (c *Client) Deallocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	defer c.change(ctx, byHandle(f.Handle))()
	return c.changedAs(c.Client.Deallocate(ctx, f, offset, length))
}

func (c *Client) Copy(ctx context.Context, from nfs.File, fromOffset uint64, to nfs.File, toOffset, length uint64) (uint64, error) {
	defer c.change(ctx, byHandle(to.Handle))()
	return c.Client.Copy(ctx, from, fromOffset, to, toOffset, length)
}

// Lock changes nothing. But its caller must see what was written before, even by a program on the server
// whose change is recalled only afterwards.
func (c *Client) Lock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	defer c.change(ctx, byHandle(f.Handle))()
	return c.Client.Lock(ctx, f, lock)
}

func (c *Client) SetXattr(ctx context.Context, h nfs.Handle, name string, value []byte, mode nfs.XattrMode) error {
	defer c.change(ctx, byHandle(h))()
	return c.Client.SetXattr(ctx, h, name, value, mode)
}

func (c *Client) RemoveXattr(ctx context.Context, h nfs.Handle, name string) error {
	defer c.change(ctx, byHandle(h))()
	return c.Client.RemoveXattr(ctx, h, name)
}

func (c *Client) Link(ctx context.Context, h, dir nfs.Handle, name string) (nfs.Attr, nfs.DirChange, error) {
	defer c.change(ctx, byHandle(h))()
	attr, change, err := c.Client.Link(ctx, h, dir, name)
	attr, err = c.changedAs(attr, err)
	return attr, change, err
}

func (c *Client) Remove(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	defer c.change(ctx, byName(dir, name))()
	return c.Client.Remove(ctx, dir, name)
}

// RemoveDir removes a file just as well on NFSv4.
func (c *Client) RemoveDir(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	defer c.change(ctx, byName(dir, name))()
	return c.Client.RemoveDir(ctx, dir, name)
}

func (c *Client) Rename(ctx context.Context, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) (from, to nfs.DirChange, err error) {
	defer c.change(ctx, byName(fromDir, fromName), byName(toDir, toName))()
	return c.Client.Rename(ctx, fromDir, fromName, toDir, toName)
}
