package nfs4

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// maxXattr is Linux's limit on a value, and on a file's names together.
const maxXattr = 64 << 10

// onXattrs runs r if the share has extended attributes.
func (c *client) onXattrs(ctx context.Context, r *request) error {
	if !c.Info().Xattrs {
		return nfs.ErrNotSupp
	}
	return c.do(ctx, r)
}

func (c *client) GetXattr(ctx context.Context, h nfs.Handle, name string) (value []byte, err error) {
	op := &wire.GetXattr{Name: name}
	r := &request{ops: []wire.Op{&wire.PutFH{Handle: h}, op}, main: op, bulky: true}
	r.consume = func() { value = bytes.Clone(op.Res) }
	err = c.onXattrs(ctx, r)
	return value, err
}

func (c *client) SetXattr(ctx context.Context, h nfs.Handle, name string, value []byte, mode nfs.XattrMode) error {
	if len(value) > maxXattr {
		return nfs.ErrXattrTooBig
	}
	op := &wire.SetXattr{Mode: mode, Name: name, Value: value}
	r := c.mutation(ctx, op, &wire.PutFH{Handle: h}, op)
	err := c.onXattrs(ctx, r)
	if r.uncertain && errors.Is(err, nfs.ErrExist) {
		if found, readErr := c.GetXattr(inspecting(ctx), h, name); readErr == nil && bytes.Equal(found, value) {
			return nil
		}
	}
	return err
}

func (c *client) RemoveXattr(ctx context.Context, h nfs.Handle, name string) error {
	op := &wire.RemoveXattr{Name: name}
	r := c.mutation(ctx, op, &wire.PutFH{Handle: h}, op)
	if err := c.onXattrs(ctx, r); !r.uncertain || !errors.Is(err, nfs.ErrNoXattr) {
		return err
	}
	return nil
}

func (c *client) ListXattrs(ctx context.Context, h nfs.Handle) (names []string, err error) {
	op := &wire.ListXattrs{MaxCount: uint32(min(maxXattr, c.Info().MaxRead))}
	for size := 0; ; op.Cookie = op.Res.Cookie {
		if err := c.onXattrs(ctx, &request{ops: []wire.Op{&wire.PutFH{Handle: h}, op}, main: op, bulky: true}); err != nil {
			return nil, err
		}
		for _, name := range op.Res.Names {
			if name == "" || bytes.IndexByte([]byte(name), 0) >= 0 {
				return nil, fmt.Errorf("%w: %q is not the name of an extended attribute", xdr.ErrMalformed, name)
			}
			size += len(name) + 1
		}
		switch names = append(names, op.Res.Names...); {
		case size > maxXattr:
			return nil, nfs.ErrXattrTooBig
		case op.Res.EOF:
			return names, nil
		case len(op.Res.Names) == 0:
			return nil, fmt.Errorf("%w: a list of extended attributes neither ends nor goes on", xdr.ErrMalformed)
		}
	}
}
