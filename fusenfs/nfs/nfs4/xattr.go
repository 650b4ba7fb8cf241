package nfs4

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/session"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/nfs/resent"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// maxXattr is Linux's limit on a value, and on a file's names together.
const maxXattr = 64 << 10

func (c *client) GetXattr(ctx context.Context, h nfs.Handle, name string) (value []byte, err error) {
	op := &wire.GetXattr{Name: name}
	err = c.readXattrs(ctx, h, op, func() { value = bytes.Clone(op.Res) })
	return value, err
}

func (c *client) readXattrs(ctx context.Context, h nfs.Handle, op wire.Op, consume func()) error {
	if !c.Info().Xattrs {
		return nfs.ErrNotSupp
	}
	r := session.On(h, op)
	r.Bulky, r.Consume = true, consume
	return c.opens.Do(ctx, r)
}

func (c *client) changeXattr(ctx context.Context, h nfs.Handle, op wire.Op, check resent.Check) error {
	if !c.Info().Xattrs {
		return nfs.ErrNotSupp
	}
	_, err := c.mutate(ctx, nil, session.On(h, op), check)
	return err
}

func (c *client) SetXattr(ctx context.Context, h nfs.Handle, name string, value []byte, mode nfs.XattrMode) error {
	if len(value) > maxXattr {
		return nfs.ErrXattrTooBig
	}
	check := resent.Check{Refusal: nfs.ErrExist, Look: func(ctx context.Context) (nfs.Entry, bool, error) {
		found, err := c.GetXattr(ctx, h, name)
		return nfs.Entry{}, bytes.Equal(found, value), err
	}}
	return c.changeXattr(ctx, h, &wire.SetXattr{Mode: mode, Name: name, Value: value}, check)
}

func (c *client) RemoveXattr(ctx context.Context, h nfs.Handle, name string) error {
	return c.changeXattr(ctx, h, &wire.RemoveXattr{Name: name}, resent.Check{Refusal: nfs.ErrNoXattr})
}

func (c *client) ListXattrs(ctx context.Context, h nfs.Handle) (names []string, err error) {
	op := &wire.ListXattrs{MaxCount: uint32(min(maxXattr, c.Info().MaxRead))}
	for size := 0; ; op.Cookie = op.Res.Cookie {
		if err := c.readXattrs(ctx, h, op, nil); err != nil {
			return nil, err
		}
		for _, name := range op.Res.Names {
			if isNoXattrName(name) {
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

func isNoXattrName(name string) bool { return name == "" || strings.ContainsRune(name, 0) }

// isWholeList reports whether one LISTXATTRS has brought all the names. Linux 6.1 claims the end
// also when they fill the reply to its last byte, and more would follow.
func isWholeList(op *wire.ListXattrs) bool {
	size := 0
	for _, name := range op.Res.Names {
		size += 4 + (len(name)+3)&^3
	}
	return op.Res.EOF && size < int(op.MaxCount) && !slices.ContainsFunc(op.Res.Names, isNoXattrName)
}
