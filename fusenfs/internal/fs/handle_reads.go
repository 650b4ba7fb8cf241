package fs

import (
	"context"
	"math/bits"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
)

// This file gets a descriptor's data from the server.

// smallestChunk keeps the chunks of a read-ahead window few, however little a READ may bring.
const smallestChunk = 64 << 10

// chunkSize is a power of two, since replies arrive in buffers of such sizes.
func chunkSize(maxRead int) int { return 1 << (bits.Len(uint(max(maxRead, smallestChunk))) - 1) }

// read fills buf from the server, and is short only at the end of the file.
func (h *handle) read(r request, offset uint64, buf []byte) (length int, err error) {
	most := r.fs.info.MaxRead
	if len(buf) <= most {
		err = h.call(r, func(ctx context.Context, target nfs.File) (err error) {
			length, _, err = r.fs.client.Read(ctx, target, offset, buf)
			return err
		})
		return length, err
	}
	var parts errgroup.Group
	lengths := make([]int, (len(buf)+most-1)/most)
	for i := range lengths {
		parts.Go(func() (err error) {
			lengths[i], err = h.read(r, offset+uint64(i*most), buf[i*most:min((i+1)*most, len(buf))])
			return err
		})
	}
	err = parts.Wait()
	for _, part := range lengths {
		if length += part; part < most {
			break
		}
	}
	return length, err
}

func (h *handle) fetchAhead(offset uint64, length int, done func(nfs.Loan)) {
	f := h.file
	f.use()
	go func() {
		defer f.unuse()
		done(h.borrow(f.fs.background(f.fs.requests.Load().ctx), offset, length))
	}()
}

// borrow returns a loan that is short after an error, or at the end of the file. It holds
// little more than length bytes, and is the reply itself if one READ brings them all.
func (h *handle) borrow(r request, offset uint64, length int) nfs.Loan {
	var first nfs.Loan
	if length <= r.fs.info.MaxRead {
		err := h.call(r, func(ctx context.Context, target nfs.File) (err error) {
			first, err = r.fs.client.Borrow(ctx, target, offset, length)
			return err
		})
		if err != nil {
			return nfs.Loan{}
		}
		if len(first.Data) == length && (first.Memory == nil || first.Memory.Fits(length)) {
			return first
		}
	}
	memory := rpc.GetBuffer(length)
	got := copy(memory.Bytes, first.Data)
	if first.Return(); got < length && !first.EOF {
		if more, err := h.read(r, offset+uint64(got), memory.Bytes[got:]); err == nil {
			got += more
		}
	}
	return nfs.Loan{Data: memory.Bytes[:got], Memory: memory}
}
