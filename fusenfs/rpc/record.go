package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

// MaxRecord is enough for 1 MiB of data and any headers around it.
const MaxRecord = 1<<20 + 64<<10

const lastFragment = 1 << 31

// ErrTooLarge means that a record is above the reader's limit. The stream is then unusable.
var ErrTooLarge = errors.New("RPC record too large")

// ReadRecord reads one record (RFC 5531 section 11) of at most limit bytes, which
// must not be above 4 MiB. The caller releases it.
func ReadRecord(r io.Reader, limit int) (*Buffer, error) {
	var mark [4]byte
	if _, err := io.ReadFull(r, mark[:]); err != nil {
		return nil, err
	}
	record := GetBuffer(0)
	for {
		word := binary.BigEndian.Uint32(mark[:])
		size, start := int(word&^lastFragment), len(record.Bytes)
		if size > limit-start {
			record.Release()
			return nil, fmt.Errorf("%w: %d bytes or more, and the limit is %d", ErrTooLarge, start+size, limit)
		}
		record = record.grow(size)
		_, err := io.ReadFull(r, record.Bytes[start:])
		if err == nil && word&lastFragment != 0 {
			return record, nil
		}
		if err == nil {
			_, err = io.ReadFull(r, mark[:])
		}
		if err != nil {
			record.Release()
			return nil, fmt.Errorf("in the middle of an RPC record: %w", err)
		}
	}
}

// WriteRecord writes parts as one record. Calls on one writer must not overlap.
func WriteRecord(w io.Writer, parts ...[]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	// Only a bare socket gathers. On TLS each part would cost a record and a system call.
	if tcp, ok := w.(*net.TCPConn); ok && size > headerRoom {
		mark := binary.BigEndian.AppendUint32(nil, uint32(size)|lastFragment)
		vector := append(append(make(net.Buffers, 0, 1+len(parts)), mark), parts...)
		_, err := vector.WriteTo(tcp)
		return err
	}
	buffer := GetBuffer(4 + size)
	defer buffer.Release()
	joined := binary.BigEndian.AppendUint32(buffer.Bytes[:0], uint32(size)|lastFragment)
	for _, part := range parts {
		joined = append(joined, part...)
	}
	_, err := w.Write(joined)
	return err
}
