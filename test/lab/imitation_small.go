package lab

import (
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

// EightOperations grants sessions of 8 operations in a COMPOUND, and refuses a longer one at
// its SEQUENCE (RFC 8881, sections 18.36.3 and 15.1.3.11).
var EightOperations = stateless(layer{v4: func(c compound) outcome {
	const limit = 8
	if len(c.ops) > limit {
		return outcome{0, wire.ErrTooManyOps}
	}
	o := c.forward(c.ops)
	if create, ok := c.ops[0].(*wire.CreateSession); ok {
		create.Res.Fore.MaxOps = min(create.Res.Fore.MaxOps, limit)
	}
	return o
}})

// ShortReads brings an odd part of what a large READ asks for, on NFSv4 (RFC 8881, section 18.22.3).
var ShortReads = stateless(layer{v4: func(c compound) outcome {
	const most = 300_001
	for _, op := range c.ops {
		if read, ok := op.(*wire.Read); ok {
			read.Count = min(read.Count, most)
		}
	}
	return c.forward(c.ops)
}})

// NoSymlinks refuses to make a symlink with NOTSUPP, on NFSv3 (RFC 1813, section 3.3.10) and NFSv4.
var NoSymlinks = stateless(layer{
	v3: func(procedure string, _ words) []uint32 {
		if procedure == "SYMLINK" {
			return []uint32{uint32(nfs.ErrNotSupp), 0, 0} // and no attributes
		}
		return nil
	},
	v4: func(c compound) outcome {
		o := c.refuse(func(_ int, op wire.Op) nfs.Status {
			if create, ok := op.(*wire.Create); ok && create.Type == nfs.Symlink {
				return nfs.ErrNotSupp
			}
			return wire.OK
		})
		return c.rewriteAttrs(o, func(a *wire.Attrs) { a.SymlinkSupport = false })
	},
})

// ScatteredFileIDs spreads file ids over all 64 bits, which RFC 8881 allows and Azure Files is
// reported to do. Like that service it has only NFSv4.1. An id always gives the same scattered one.
var ScatteredFileIDs = Traits(OnlyV41, stateless(layer{v4: func(c compound) outcome {
	const scatter, gather = 0x9e3779b97f4a7c15, 0xf1de83e19937733d // their product is 1 in 64 bits
	for _, op := range c.ops {
		attrsGiven(op).FileID *= gather
	}
	return c.rewriteAttrs(c.forward(c.ops), func(a *wire.Attrs) {
		a.FileID *= scatter
		a.MountedOnFileID *= scatter
	})
}}))
