package nfs3

import (
	"context"
	"strings"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

func (c *client) GetAttr(ctx context.Context, h nfs.Handle) (attr nfs.Attr, err error) {
	err = c.do(ctx, &request{proc: procGetAttr, args: argsOn(h), results: func(d *xdr.Decoder) { attr = decodeAttr(d) }})
	return attr, err
}

// attrOr returns the attributes that a reply held, or else asks for them.
func (c *client) attrOr(ctx context.Context, attr *nfs.Attr, h nfs.Handle) (nfs.Attr, error) {
	if attr != nil {
		return *attr, nil
	}
	return c.GetAttr(ctx, h)
}

func (c *client) SetAttr(ctx context.Context, f nfs.File, set nfs.SetAttr) (nfs.Attr, error) {
	args := argsOn(f.Handle)
	encodeSetAttr(args, set)
	args.Bool(false) // no guard
	var after *nfs.Attr
	err := c.do(ctx, &request{proc: procSetAttr, args: args, open: f, results: func(d *xdr.Decoder) { after = decodeChange(d).After }})
	if err != nil {
		return nfs.Attr{}, err
	}
	return c.attrOr(uninterruptible(ctx), after, f.Handle)
}

func (c *client) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	if err := c.checkName(name); err != nil {
		return nfs.Entry{}, err
	}
	var file found
	err := c.do(ctx, &request{proc: procLookup, args: argsIn(dir, name), results: func(d *xdr.Decoder) { file = decodeLookup(d) }})
	if err != nil {
		return nfs.Entry{}, err
	}
	attr, err := c.attrOr(ctx, file.attr, file.handle)
	return nfs.Entry{Handle: file.handle, Attr: attr}, err
}

// complete fills in what a reply left out about a name.
func (c *client) complete(ctx context.Context, dir nfs.Handle, name string, file found) (nfs.Entry, error) {
	if file.handle == "" {
		return c.Lookup(ctx, dir, name)
	}
	attr, err := c.attrOr(ctx, file.attr, file.handle)
	return nfs.Entry{Handle: file.handle, Attr: attr}, err
}

func (c *client) ReadLink(ctx context.Context, h nfs.Handle) (target string, err error) {
	err = c.do(ctx, &request{proc: procReadLink, args: argsOn(h), results: func(d *xdr.Decoder) { target = decodeTarget(d) }})
	return target, err
}

func decodeTarget(d *xdr.Decoder) string {
	decodeOptionalAttr(d)
	target := d.String(maxPath)
	if strings.Contains(target, "\x00") {
		d.Failf("a symlink's target holds NUL")
	}
	return target
}

// checkName refuses what NFSv4 would: NFSv3 gives ".." its meaning, and knfsd
// answers a long name with GARBAGE_ARGS.
func (c *client) checkName(name string) error {
	switch {
	case !isPlainName(name) || isDots(name):
		return nfs.ErrBadName
	case len(name) > c.info.MaxName:
		return nfs.ErrNameTooLong
	}
	return nil
}

func isPlainName(name string) bool { return name != "" && !strings.ContainsAny(name, "/\x00") }
func isDots(name string) bool      { return name == "." || name == ".." }
