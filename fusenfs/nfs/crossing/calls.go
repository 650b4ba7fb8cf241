package crossing

import (
	"context"

	"fusenfs.io/csi/fusenfs/nfs"
)

// The calls here find no new file. They take the tags off, and move the ids in the reply.
// Client does not embed the server's client, so that a new call cannot send a tag by oversight.

var _ nfs.Client = (*Client)(nil)

//revive:disable:exported // nfs.Client describes them

func (c *Client) Info() nfs.Info                     { return c.server.Info() }
func (c *Client) Outage() error                      { return c.server.Outage() }
func (c *Client) Settle(key uint64)                  { c.server.Settle(key) }
func (c *Client) Shutdown(ctx context.Context) error { return c.server.Shutdown(ctx) }
func (c *Client) Detach()                            { c.server.Detach() }
func (c *Client) Close(f nfs.File)                   { c.server.Close(bareFile(f)) }

func (c *Client) Prune(keepOpen func(nfs.OpenID) bool, keepKey func(uint64) bool) {
	c.server.Prune(keepOpen, keepKey)
}

func (c *Client) StatFS(ctx context.Context, h nfs.Handle) (nfs.FSStat, error) {
	return c.server.StatFS(ctx, bare(h))
}

func (c *Client) GetAttr(ctx context.Context, h nfs.Handle) (nfs.Attr, error) {
	h, t := split(h)
	attr, err := c.server.GetAttr(ctx, h)
	return t.attr(attr), err
}

func (c *Client) SetAttr(ctx context.Context, f nfs.File, set nfs.SetAttr) (nfs.Attr, error) {
	f, t := splitFile(f)
	if err := checkChange(t); err != nil {
		return nfs.Attr{}, err
	}
	attr, err := c.server.SetAttr(outward(ctx), f, set)
	return t.attr(attr), err
}

func (c *Client) ReadLink(ctx context.Context, h nfs.Handle) (string, error) {
	return c.server.ReadLink(ctx, bare(h))
}

func (c *Client) Create(ctx context.Context, dir nfs.Handle, name string, set nfs.SetAttr) (nfs.Created, error) {
	d := c.directory(dir)
	if err := checkChange(d.tag); err != nil {
		return nfs.Created{}, err
	}
	return d.made(c.server.Create(outward(ctx), d.handle, name, set))
}

func (c *Client) Make(ctx context.Context, dir nfs.Handle, name string, what nfs.Object) (nfs.Created, error) {
	d := c.directory(dir)
	if err := checkChange(d.tag); err != nil {
		return nfs.Created{}, err
	}
	return d.made(c.server.Make(outward(ctx), d.handle, name, what))
}

func (c *Client) Link(ctx context.Context, h, dir nfs.Handle, name string) (nfs.Attr, nfs.DirChange, error) {
	h, t := split(h)
	dir, dirTag := split(dir)
	if err := checkChange(t, dirTag); err != nil {
		return nfs.Attr{}, nfs.DirChange{}, err
	}
	attr, change, err := c.server.Link(outward(ctx), h, dir, name)
	return t.attr(attr), dirTag.change(change), err
}

func (c *Client) Remove(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return remove(ctx, c.server.Remove, dir, name)
}

func (c *Client) RemoveDir(ctx context.Context, dir nfs.Handle, name string) (nfs.DirChange, error) {
	return remove(ctx, c.server.RemoveDir, dir, name)
}

func remove(ctx context.Context, call func(context.Context, nfs.Handle, string) (nfs.DirChange, error), dir nfs.Handle, name string) (nfs.DirChange, error) {
	dir, t := split(dir)
	if err := checkChange(t); err != nil {
		return nfs.DirChange{}, err
	}
	change, err := call(outward(ctx), dir, name)
	return t.change(change), err
}

func (c *Client) Rename(ctx context.Context, fromDir nfs.Handle, fromName string, toDir nfs.Handle, toName string) (from, to nfs.DirChange, err error) {
	fromDir, fromTag := split(fromDir)
	toDir, toTag := split(toDir)
	if err := checkChange(fromTag, toTag); err != nil {
		return from, to, err
	}
	from, to, err = c.server.Rename(outward(ctx), fromDir, fromName, toDir, toName)
	return fromTag.change(from), toTag.change(to), err
}

func (c *Client) Open(ctx context.Context, f nfs.File, access nfs.Access) (nfs.File, nfs.Attr, error) {
	target, t := splitFile(f)
	if err := checkChange(t); err != nil && access&nfs.WriteAccess != 0 {
		return nfs.File{}, nfs.Attr{}, err
	}
	opened, attr, err := c.server.Open(outward(ctx), target, access)
	if opened.Handle != "" {
		opened.Handle = f.Handle
	}
	return opened, t.attr(attr), err
}

func (c *Client) Read(ctx context.Context, f nfs.File, offset uint64, buf []byte) (n int, eof bool, err error) {
	return c.server.Read(ctx, bareFile(f), offset, buf)
}

func (c *Client) Borrow(ctx context.Context, f nfs.File, offset uint64, length int) (nfs.Loan, error) {
	return c.server.Borrow(ctx, bareFile(f), offset, length)
}

func (c *Client) Write(ctx context.Context, f nfs.File, w nfs.Write) (nfs.Written, error) {
	f, t := splitFile(f)
	if p, _ := nfs.TakePiggyback(ctx); p.FollowUp != nil {
		tagged := p.FollowUp.File
		h, itsTag := split(tagged)
		p.FollowUp.File = h
		defer func() { p.FollowUp.File, p.FollowUp.Attr = tagged, itsTag.attr(p.FollowUp.Attr) }()
	}
	written, err := c.server.Write(outward(ctx), f, w)
	written.Attr = t.optionalAttr(written.Attr)
	return written, err
}

func (c *Client) Commit(ctx context.Context, f nfs.File) (nfs.Written, error) {
	f, t := splitFile(f)
	written, err := c.server.Commit(ctx, f)
	written.Attr = t.optionalAttr(written.Attr)
	return written, err
}

func (c *Client) Seek(ctx context.Context, f nfs.File, offset uint64, hole bool) (uint64, error) {
	return c.server.Seek(ctx, bareFile(f), offset, hole)
}

func (c *Client) Allocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	f, t := splitFile(f)
	attr, err := c.server.Allocate(ctx, f, offset, length)
	return t.attr(attr), err
}

func (c *Client) Deallocate(ctx context.Context, f nfs.File, offset, length uint64) (nfs.Attr, error) {
	f, t := splitFile(f)
	attr, err := c.server.Deallocate(ctx, f, offset, length)
	return t.attr(attr), err
}

func (c *Client) Copy(ctx context.Context, from nfs.File, fromOffset uint64, to nfs.File, toOffset, length uint64) (uint64, error) {
	return c.server.Copy(ctx, bareFile(from), fromOffset, bareFile(to), toOffset, length)
}

func (c *Client) Lock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	return c.server.Lock(ctx, bareFile(f), lock)
}

func (c *Client) Unlock(ctx context.Context, f nfs.File, lock nfs.Lock) error {
	return c.server.Unlock(ctx, bareFile(f), lock)
}

func (c *Client) TestLock(ctx context.Context, f nfs.File, lock nfs.Lock) (*nfs.Lock, error) {
	return c.server.TestLock(ctx, bareFile(f), lock)
}

func (c *Client) GetXattr(ctx context.Context, h nfs.Handle, name string) ([]byte, error) {
	return c.server.GetXattr(ctx, bare(h), name)
}

func (c *Client) SetXattr(ctx context.Context, h nfs.Handle, name string, value []byte, mode nfs.XattrMode) error {
	return c.server.SetXattr(ctx, bare(h), name, value, mode)
}

func (c *Client) ListXattrs(ctx context.Context, h nfs.Handle) ([]string, error) {
	return c.server.ListXattrs(ctx, bare(h))
}

func (c *Client) RemoveXattr(ctx context.Context, h nfs.Handle, name string) error {
	return c.server.RemoveXattr(ctx, bare(h), name)
}
