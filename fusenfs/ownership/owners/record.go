package owners

import (
	"encoding/binary"
	"hash/fnv"
	"math/rand/v2"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/crossing"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// The layout of a table file; see docs/formats/owners.md.
const (
	pageSize      = 64 << 10
	slotsPerPage  = 1600
	pagesPerTable = 64
	tombstoneSize = 8
	recordSize    = 32
	tombstonesAt  = 1536
	recordsAt     = tombstonesAt + slotsPerPage*tombstoneSize
)

// Where each field of a record starts. A group or mode is written together with its epoch.
const (
	nonceAt      = 0
	stampAt      = 4
	eraAt        = 10
	handleAt     = 13
	uidAt        = 16
	gidAt        = 20
	modeEpochAt  = 27
	modeBitsMask = 0o7777
)

const (
	max24 = 1<<24 - 1
	// stampSlack is the low bits of a record's time, which are not stored: it is rounded up.
	stampSlack = 1<<16 - 1
)

var order = binary.BigEndian

// slot is where one file id has its record and its tombstone.
type slot struct {
	page  uint64 // counted across all table files
	index int
}

func slotOf(fileID uint64) slot {
	return slot{page: fileID / slotsPerPage, index: int(fileID % slotsPerPage)}
}

func (s slot) fileID() uint64       { return s.page*slotsPerPage + uint64(s.index) }
func (s slot) recordOffset() int    { return recordsAt + s.index*recordSize }
func (s slot) tombstoneOffset() int { return tombstonesAt + s.index*tombstoneSize }

// record is the stored owner of one file. With a nonce of zero, there is none.
type record struct {
	names.Owner
	nonce uint32
	stamp int64 // a time at which the file already existed
	mark  mark
}

func newRecord(file nfs.Entry, o names.Owner, era uint32) record {
	return record{Owner: o, nonce: markedNonce(1+rand.Uint32N(1<<32-1), false), stamp: stampOf(file.Attr) | stampSlack, mark: mark{era, shortHash(file.Handle)}}
}

// The low bits of a nonce say whether its file was without a record before. An entry says so too, but may die with its mount.
const bareMask, bareBits = 1<<12 - 1, 0xba5

func markedNonce(nonce uint32, wasBare bool) uint32 {
	switch {
	case wasBare:
		return nonce&^bareMask | bareBits
	case nonce&bareMask == bareBits:
		return nonce + 1
	}
	return nonce
}

func (r record) encode() []byte {
	b := order.AppendUint32(make([]byte, 0, recordSize), r.nonce)
	b = order.AppendUint64(b, uint64(r.stamp))[:eraAt]
	return r.Append(appendUint24(appendUint24(b, r.mark.era^r.eraMask()), r.mark.handle))
}

func decodeRecord(b []byte) record {
	r := record{
		Owner: names.DecodeOwner(b[uidAt:]),
		nonce: order.Uint32(b[nonceAt:]),
		stamp: int64(order.Uint64(b[stampAt:])) | stampSlack,
		mark:  mark{uint24(b[eraAt:]), uint24(b[handleAt:])},
	}
	r.mark.era ^= r.eraMask()
	return r
}

// eraMask ties the stored era to the rest of the mark and to its record. A renewed mark that is read
// half-written, or lands on a later file's record, is then of no one's era, and so is never compared.
func (r record) eraMask() uint32 { return (r.nonce ^ r.mark.handle) & max24 }

func appendUint24(b []byte, n uint32) []byte { return append(b, byte(n>>16), byte(n>>8), byte(n)) }

func uint24(b []byte) uint32 { return uint32(b[0])<<16 | uint32(b[1])<<8 | uint32(b[2]) }

// tombstone ends the record with its nonce. It spares the file that was removed, should
// that live on: another node can link or rename a file just as its last known name goes.
type tombstone struct{ nonce, victim uint32 }

func (t tombstone) encode() []byte {
	return order.AppendUint32(order.AppendUint32(nil, t.nonce), t.victim)
}

func (t tombstone) ends(r record, file nfs.Handle) bool {
	return t.nonce == r.nonce && t.victim != uint32(hashHandle(file))
}

func hashHandle(h nfs.Handle) uint64 { return hashOf(string(crossing.Lasting(h))) }

func hashOf(text string) uint64 {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(text))
	return hash.Sum64()
}

// contents is what a slot holds.
type contents struct {
	record    record
	tombstone tombstone
}

// contentsOf reads a slot of a whole page. A nil page is empty.
func contentsOf(page []byte, s slot) contents {
	if page == nil {
		return contents{}
	}
	b := page[s.tombstoneOffset():]
	return contents{decodeRecord(page[s.recordOffset():]), tombstone{order.Uint32(b), order.Uint32(b[4:])}}
}

// describes tells this file's record from one left by an earlier file with its id.
func (r record) describes(attr nfs.Attr) bool {
	return r.nonce != 0 && r.Type == attr.Type && !bornAfter(attr, r.stamp)
}

func nanoseconds(t nfs.Time) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func stampOf(attr nfs.Attr) int64 { return max(nanoseconds(attr.Birth), nanoseconds(attr.Ctime)) }

// bornAfter is no test for equality: NFSv3 has no birth time, and BSD servers move
// it back when a file is given an older mtime.
func bornAfter(attr nfs.Attr, stamp int64) bool {
	return attr.Birth != nfs.Time{} && nanoseconds(attr.Birth) > stamp
}
