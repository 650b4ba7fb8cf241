package readahead

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
)

const kernelRead = 128 << 10

// rig is a file in which every byte of a block is the block's number plus the file's version.
type rig struct {
	Window
	t       *testing.T
	file    View
	fetches int
	fail    bool
}

func withWindow(t *testing.T, room int64, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r, random := &rig{t: t, file: View{Size: 32<<20 + 100}}, rand.New(rand.NewPCG(1, 1))
		all := budget.New(room)
		r.Budget = all.Open(nil)
		r.ChunkSize = 1 << 20
		r.Fetch = func(offset uint64, length int, done func(nfs.Loan)) {
			r.fetches++
			version, delay, fail := r.file.Version, time.Duration(random.IntN(5000))*time.Microsecond, r.fail
			time.AfterFunc(delay, func() {
				if fail {
					done(nfs.Loan{})
					return
				}
				memory := rpc.GetBuffer(length)
				buf := memory.Bytes
				for at := 0; at < len(buf); at += kernelRead {
					copy(buf[at:], block(offset+uint64(at), version))
				}
				done(nfs.Loan{Data: buf, Memory: memory})
			})
		}
		test(r)
		time.Sleep(idleAfter)
		r.DropIfIdle()
		if all.Open(nil).Take(int(room/2)) != nil {
			t.Error("an idle window still holds some of the budget")
		}
	})
}

func block(offset, version uint64) []byte {
	return bytes.Repeat([]byte{byte(offset/kernelRead + version)}, kernelRead)
}

func (r *rig) borrow(offset uint64) *Lent {
	lent, err := r.Read(r.file, offset, kernelRead, func(ready <-chan struct{}) error { <-ready; return nil })
	if err != nil {
		r.t.Fatalf("at %d: %v", offset, err)
	}
	return lent
}

// read reads the given blocks, and returns how many the window served.
func (r *rig) read(from, to uint64) (served uint64) {
	for offset := from * kernelRead; offset < to*kernelRead; offset += kernelRead {
		if lent := r.borrow(offset); lent != nil {
			if got := bytes.Join(lent.Parts, nil); !bytes.Equal(got, block(offset, r.file.Version)) {
				r.t.Fatalf("at %d: got %d bytes of block %d", offset, len(got), got[0])
			}
			lent.Return()
			served++
		}
	}
	return served
}

func TestLentDataOutlivesTheWindow(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		r.read(0, 20)
		lent := r.borrow(20 * kernelRead)
		r.file.Version = 100
		r.read(21, 256) // into every buffer that was given back
		if got := bytes.Join(lent.Parts, nil); !bytes.Equal(got, block(20*kernelRead, 0)) {
			t.Errorf("the lent block has become block %d", got[0])
		}
		lent.Return()
	})
}

func TestReadSpansSmallChunks(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		r.ChunkSize = kernelRead / 2
		if served := r.read(0, 256); served != 254 {
			t.Errorf("%d of 256 blocks were served", served)
		}
	})
}

func TestSequenceIsServedWithOneFetchForEachChunk(t *testing.T) {
	for _, room := range []int64{6 << 20, 256 << 20} {
		withWindow(t, room, func(r *rig) {
			if served := r.read(0, 256); served != 254 || r.fetches != 32 {
				t.Errorf("with a budget of %d, %d of 256 blocks were served from %d fetches", room, served, r.fetches)
			}
			if r.read(256, 257) != 0 {
				t.Error("a short read was served, though the file may have grown")
			}
		})
	}
}

// Linux 7.3 asks for 1 MiB at a time for a program that reads that much.
func TestLargeReadsOutOfOrderKeepTheWindow(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		for pair := uint64(0); pair < 32; pair += 2 {
			for _, mib := range []uint64{pair + 1, pair} {
				lent, err := r.Read(r.file, mib<<20, 1<<20, func(ready <-chan struct{}) error { <-ready; return nil })
				if lent != nil {
					lent.Return()
				} else if pair > 0 {
					t.Errorf("MiB %d was not served: %v", mib, err)
				}
			}
		}
		if r.fetches > 32 {
			t.Errorf("%d fetches", r.fetches)
		}
	})
}

func TestScatteredReadsFetchNothing(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		for block := range uint64(8) {
			r.read(block*30, block*30+1)
		}
		if r.fetches > 0 {
			t.Errorf("%d fetches", r.fetches)
		}
	})
}

func TestChangeDropsWhatWasFetched(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		r.read(0, 20)
		r.file.Version = 100
		if served := r.read(20, 60); served != 38 {
			t.Errorf("%d of 40 blocks were served after the change", served)
		}
	})
}

func TestFailedFetchLeavesTheReadToItsCaller(t *testing.T) {
	withWindow(t, 256<<20, func(r *rig) {
		if r.fail = true; r.read(0, 40) != 0 {
			t.Error("a block was served")
		}
	})
}
