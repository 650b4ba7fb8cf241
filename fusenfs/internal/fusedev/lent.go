package fusedev

import (
	"encoding/binary"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// lender keeps go-fuse from copying the data of a fuse.ReadResultVector into the reply's buffer. That
// goes to the kernel from where it lies, so it must stay valid until Filesystem.Replied.
type lender struct {
	Filesystem
	conn *Conn
}

func (l lender) Read(signal <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	result, status := l.Filesystem.Read(signal, in, buf)
	vector, isLent := result.(interface {
		Slices() ([][]byte, fuse.Status)
	})
	if !isLent || !status.Ok() {
		return result, status
	}
	parts, status := vector.Slices()
	if status.Ok() {
		l.conn.lent.Store(in.Unique, parts)
	}
	return fuse.ReadResultData(nil), status
}

// withLent returns all parts of the reply to a READ, of which go-fuse has made the first.
func (c *Conn) withLent(unique uint64, head []byte) [][]byte {
	reply, size := [][]byte{head}, 0
	if parts, ok := c.lent.LoadAndDelete(unique); ok {
		reply = append(reply, parts.([][]byte)...)
	}
	for _, part := range reply {
		size += len(part)
	}
	binary.NativeEndian.PutUint32(head, uint32(size))
	return reply
}
