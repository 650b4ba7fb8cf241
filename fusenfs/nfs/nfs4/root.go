package nfs4

import (
	"context"
	"fmt"
	"path"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// maxName is Linux's limit, which holds even where a server claims more, as Ganesha does.
const maxName = 255

func (c *client) Root(ctx context.Context) (nfs.Entry, error) {
	const namesPerCall = minOps - 4
	names := strings.FieldsFunc(c.config.Source.Path, func(r rune) bool { return r == '/' })
	var start wire.Op = &wire.PutRootFH{}
	for walked := 0; ; walked += namesPerCall {
		step := names[walked:min(walked+namesPerCall, len(names))]
		handle, attrs := &wire.GetFH{}, &wire.GetAttr{Request: fileAttrs.Or(c.limitAttrs())}
		r := &request{ops: []wire.Op{start}, name: wire.OpLookup}
		for _, name := range step {
			r.ops = append(r.ops, &wire.Lookup{Name: name})
		}
		r.ops = append(r.ops, handle, attrs)
		if err := c.do(ctx, r); err != nil {
			reached := names[:walked+min(r.done, len(step))]
			return nfs.Entry{}, fmt.Errorf("look up %s: %w", "/"+path.Join(reached...), err)
		}
		if walked+len(step) == len(names) {
			c.survey(&attrs.Res)
			attr, err := attrOf(&attrs.Res)
			return nfs.Entry{Handle: handle.Res, Attr: attr}, err
		}
		start = &wire.PutFH{Handle: handle.Res}
	}
}

func (c *client) limitAttrs() wire.Bitmap {
	attrs := wire.BitmapOf(wire.AttrLeaseTime, wire.AttrMaxFileSize, wire.AttrMaxName, wire.AttrMaxRead, wire.AttrMaxWrite)
	if c.minor >= 2 {
		attrs.Set(wire.AttrXattrSupport)
	}
	return attrs
}

// survey completes Info, the first time that the share is reached.
func (c *client) survey(a *wire.Attrs) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setLease(a)
	if info := &c.identity.info; !c.identity.surveyed {
		info.MaxRead, info.MaxWrite = transferSize(info.MaxRead, a.MaxRead), transferSize(info.MaxWrite, a.MaxWrite)
		if a.MaxName > 0 {
			info.MaxName = int(min(a.MaxName, maxName))
		}
		if a.MaxFileSize > 0 {
			info.MaxFileSize = min(info.MaxFileSize, a.MaxFileSize)
		}
		info.Xattrs, c.identity.surveyed = a.XattrSupport, true
	}
	c.saveIdentity()
}

// surveyLease learns the lease of a server that may have come back with other settings.
func (c *client) surveyLease(ctx context.Context) {
	op := &wire.GetAttr{Request: wire.BitmapOf(wire.AttrLeaseTime)}
	if c.do(ctx, &request{ops: []wire.Op{&wire.PutRootFH{}, op}, main: op, byKeeper: true}) == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.setLease(&op.Res)
	}
}

// setLease leaves it to the caller to save the identity.
func (c *client) setLease(a *wire.Attrs) {
	if a.LeaseTime > 0 {
		c.identity.lease = time.Duration(a.LeaseTime) * time.Second
		c.keeper.ring()
	}
}
