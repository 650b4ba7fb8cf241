package server

import (
	"os"
	"strconv"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
)

func BenchmarkReadDir(b *testing.B) {
	const files = 2000
	f := start(b)
	for i := range files {
		check(b, os.WriteFile(f.path(strconv.Itoa(i)), nil, 0o644))
	}
	p := f.connect("a")
	request := wire.BitmapOf(wire.AttrType, wire.AttrChange, wire.AttrSize, wire.AttrFileHandle, wire.AttrFileID,
		wire.AttrMode, wire.AttrOwner, wire.AttrOwnerGroup, wire.AttrTimeModify)
	for b.Loop() {
		op := &wire.ReadDir{MaxCount: maxIO, Request: request}
		if p.must(root, op); !op.Res.EOF {
			b.Fatal("the listing was cut short")
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*files), "ns/entry")
}
