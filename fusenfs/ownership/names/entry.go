// Package names keeps a volume's owners by name, in .fusenfs/owners/names.
//
// Package owners finds a record by file id. That fails for a file that has no record yet, and for
// one that a copy has given another id. So each mount also appends entries to a journal of its
// own, which say what it is about to create and which file has which name. Journals are folded
// into sorted segments.
//
// What is stored is a set: the same entries mean the same in any order, in any part, and however
// often they repeat. So nodes need no lock to append or to fold. docs/formats/owners.md has the layout.
package names

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"math"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// EntrySize is the length of a stored Entry.
const EntrySize = 64

// Kind is what an Entry says.
type Kind uint8

// Changed and Formerly are about Dir itself, which may be any file. The others are about a name in it.
const (
	Intent    Kind = 1 + iota // a mount is about to make a file; File.FileID holds its birthmark
	Withdrawn                 // the server refused the Intent with this nonce
	Moving                    // a mount is about to link or rename File to the name. Named with the same Salt closes it
	Named                     // File has the name. It closes an Intent with File's nonce
	Unnamed                   // a pod took the name from File
	Missing                   // File had the name, and a walk at Time did not find it
	Changed                   // a chown or chmod set Fields
	Formerly                  // older entries know this file as File
	Stayed                    // the server refused the Moving with this File and Salt
)

// Names that no hash gives.
const (
	changedName = iota
	formerlyName
	// RootName is the root's, in the zero Dir.
	RootName
	reservedNames
)

// Fields says which parts of an Owner count. With none, the file shows the server's owner.
type Fields uint8

// The group and the mode include their epochs.
const (
	UID Fields = 1 << iota
	GID
	Mode
	All = UID | GID | Mode
)

// These are stored beside the fields.
const lastBit, firstBit = 8, 16

// Owner is a stored owner, before the volume's fsGroup is applied to it.
type Owner struct {
	ownership.Owner
	GIDEpoch, ModeEpoch uint32
	Type                nfs.FileType
}

// With returns o with some fields taken from other.
func (o Owner) With(other Owner, fields Fields) Owner {
	if fields&UID != 0 {
		o.UID = other.UID
	}
	if fields&GID != 0 {
		o.GID, o.GIDEpoch = other.GID, other.GIDEpoch
	}
	if fields&Mode != 0 {
		o.Mode, o.ModeEpoch = other.Mode, other.ModeEpoch
	}
	return o
}

// OwnerSize is the length of a stored Owner, which is also the second half of a table's record.
const OwnerSize = 16

var order = binary.BigEndian

// Append adds the stored form of o to b.
func (o Owner) Append(b []byte) []byte {
	b = order.AppendUint32(order.AppendUint32(b, o.UID), o.GID)
	return order.AppendUint64(b, uint64(o.GIDEpoch)<<40|uint64(o.ModeEpoch)<<16|uint64(o.Type)<<12|uint64(o.Mode&0o7777))
}

// DecodeOwner undoes Append.
func DecodeOwner(b []byte) Owner {
	rest := order.Uint64(b[8:])
	return Owner{
		Owner:    ownership.Owner{UID: order.Uint32(b), GID: order.Uint32(b[4:]), Mode: uint32(rest & 0o7777)},
		GIDEpoch: uint32(rest >> 40), ModeEpoch: uint32(rest >> 16 & (1<<24 - 1)), Type: nfs.FileType(rest >> 12 & 0xf),
	}
}

// Entry is one fact.
type Entry struct {
	Dir  ownership.Key
	Name uint64 // from Hash
	File ownership.Key
	Time int64 // by the server's clock, in nanoseconds since 1970
	Owner
	Kind   Kind
	Fields Fields
	// Last says of an Unnamed that its mount took the name for the file's last, and so may have written a tombstone.
	// Of a Formerly it says that the file had only one name.
	Last bool
	// First says of a link's or rename's Named that it is known to have moved the directory's ctime, so no
	// other change within the tick came before it.
	First bool
	// Salt keeps two like events within one tick of the server's clock from counting as one.
	// In an intent, whose nonce does that, it is for SawFree.
	Salt uint16
}

// IsIntent reports whether e comes from before its file was made, and so has no file id.
func (e Entry) IsIntent() bool { return e.Kind == Intent || e.Kind == Withdrawn }

// freeStep is the unit of an intent's Salt.
const freeStep = 10 * time.Millisecond

// SawFree notes in an intent that the name was free at most so long before its Time.
func (e *Entry) SawFree(ago time.Duration) {
	if steps := ago/freeStep + 1; steps > 0 && steps <= math.MaxUint16 {
		e.Salt = uint16(steps)
	}
}

// FoundFreeAfter reports whether this intent's mount found the name free after a time that the server gave.
// file is any on that server, or a copy of one, and shows how coarse its clock is.
func (e Entry) FoundFreeAfter(stamp int64, file nfs.Attr) bool {
	margin := fineTick
	if file.Mtime.Nsec == 0 {
		margin = tick
	}
	return e.Kind == Intent && e.Salt != 0 && e.Time-int64(e.Salt)*int64(freeStep) > stamp+margin
}

// Hash stands for a name. It is a strong one, so that no user can choose a name that takes another's owner.
func Hash(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return max(order.Uint64(sum[:]), reservedNames)
}

// Change returns the entry of a chown or chmod.
func Change(file ownership.Key, to Owner, fields Fields, time int64) Entry {
	return Entry{Kind: Changed, Dir: file, Name: changedName, Owner: to, Fields: fields, Time: time}
}

// Alias returns the entry that leads from a file's new key to its former one.
func Alias(dir, former ownership.Key, time int64) Entry {
	return Entry{Kind: Formerly, Dir: dir, Name: formerlyName, File: former, Time: time}
}

// Append adds the stored form of e to b.
func (e Entry) Append(b []byte) []byte {
	start := len(b)
	b = order.AppendUint64(order.AppendUint64(b, e.Dir.FileID), e.Name)
	b = order.AppendUint32(order.AppendUint32(b, e.Dir.Nonce), e.File.Nonce)
	b = order.AppendUint64(order.AppendUint64(b, e.File.FileID), uint64(e.Time))
	flags := byte(e.Fields)
	if e.Last {
		flags |= lastBit
	}
	if e.First {
		flags |= firstBit
	}
	b = order.AppendUint16(append(e.Owner.Append(b), byte(e.Kind), flags), e.Salt)
	return order.AppendUint32(b, crc32.ChecksumIEEE(b[start:]))
}

// Decode undoes Append. It reports false for bytes that are damaged or not yet written.
func Decode(b []byte) (Entry, bool) {
	if len(b) < EntrySize || order.Uint32(b[60:]) != crc32.ChecksumIEEE(b[:60]) {
		return Entry{}, false
	}
	return Entry{
		Dir: ownership.Key{FileID: order.Uint64(b), Nonce: order.Uint32(b[16:])}, Name: order.Uint64(b[8:]),
		File: ownership.Key{FileID: order.Uint64(b[24:]), Nonce: order.Uint32(b[20:])}, Time: int64(order.Uint64(b[32:])),
		Owner: DecodeOwner(b[40:]), Kind: Kind(b[56]), Fields: Fields(b[57]) & All, Salt: order.Uint16(b[58:]),
		Last: b[57]&lastBit != 0, First: b[57]&firstBit != 0,
	}, true
}

// position is what segments are sorted by. It leaves out the directory's nonce, so that the
// entries from before a directory had a record lie beside the later ones.
type position struct{ dir, name uint64 }

func (e Entry) position() position { return position{e.Dir.FileID, e.Name} }

func positionOf(stored []byte) position {
	return position{order.Uint64(stored), order.Uint64(stored[8:])}
}

func (p position) compare(other position) int {
	return cmp.Or(cmp.Compare(p.dir, other.dir), cmp.Compare(p.name, other.name))
}

func byPosition(a, b Entry) int { return a.position().compare(b.position()) }

// byTime breaks ties, so that every node comes to the same result. Only a rename can take a name
// that is in use, so an entry with a salt goes after that of a create, which has none.
func byTime(a, b Entry) int {
	return cmp.Or(cmp.Compare(a.Time, b.Time), cmp.Compare(a.Kind, b.Kind), cmp.Compare(min(a.Salt, 1), min(b.Salt, 1)),
		cmp.Compare(a.File.Nonce, b.File.Nonce), cmp.Compare(a.File.FileID, b.File.FileID), cmp.Compare(a.Salt, b.Salt), cmp.Compare(a.Fields, b.Fields),
		cmp.Compare(a.UID, b.UID), cmp.Compare(a.GID, b.GID), cmp.Compare(a.Mode, b.Mode))
}
