package names

import (
	"encoding/hex"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// The directory's id, the name, both nonces, the file's id, the time, the owner, kind, fields, salt and checksum.
const storedEntry = "0102030405060708 3b9c358f36f0a31b 11121314 21222324 3132333435363738 4142434445464748 " +
	"000003e7 00000bb9 000002 000001 19a0 04 07 5152 1010d86d"

var entryOfVersion1 = Entry{
	Dir: ownership.Key{FileID: 0x0102030405060708, Nonce: 0x11121314}, Name: Hash("file"),
	File: ownership.Key{FileID: 0x3132333435363738, Nonce: 0x21222324}, Time: 0x4142434445464748,
	Owner: Owner{Owner: ownership.Owner{UID: 999, GID: 3001, Mode: 0o4640}, GIDEpoch: 2, ModeEpoch: 1, Type: nfs.Regular},
	Kind:  Named, Fields: All, Salt: 0x5152,
}

func TestVersion1IsWritten(t *testing.T) {
	if got, want := hex.EncodeToString(entryOfVersion1.Append(nil)), strings.ReplaceAll(storedEntry, " ", ""); got != want {
		t.Errorf("got\n%s, want\n%s", got, want)
	}
	if flags := (Entry{Last: true}).Append(Entry{First: true}.Append(nil)); flags[57] != 16 || flags[EntrySize+57] != 8 {
		t.Errorf("the flags are %d and %d", flags[57], flags[EntrySize+57])
	}
	numbers := []uint64{
		uint64(Intent), uint64(Withdrawn), uint64(Moving), uint64(Named), uint64(Unnamed), uint64(Missing), uint64(Changed), uint64(Formerly), uint64(Stayed),
		uint64(UID), uint64(GID), uint64(Mode), changedName, formerlyName, RootName,
	}
	if want := []uint64{1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 4, 0, 1, 2}; !slices.Equal(numbers, want) {
		t.Errorf("the kinds, fields and reserved names are %v, want %v", numbers, want)
	}
	inStore(t, func(s store) {
		s.check(s.fold(nil, s.journal(entryOfVersion1).file.name))
		s.check(MarkComplete(s.Context(), s.client, s.dir, Walk{}, nil))
		var got []string
		for _, file := range s.files("") {
			got = append(got, regexp.MustCompile(`[a-z2-7]{16}`).ReplaceAllString(file.Name, "X"))
		}
		slices.Sort(got)
		want := []string{"complete", "folded.v1.journal.X.64", "has.v1.journal.X", "has.v1.segment.X.1", "v1.journal.X", "v1.segment.X.1"}
		if !slices.Equal(got, want) {
			s.Errorf("the files are %q, want %q", got, want)
		}
	})
}

func TestVersion1IsRead(t *testing.T) {
	for _, name := range []string{"v1.journal.aaaaaaaaaaaaaaaa", "v1.segment.aaaaaaaaaaaaaaaa.1"} {
		inStore(t, func(s store) {
			stored, err := hex.DecodeString(strings.ReplaceAll(storedEntry, " ", ""))
			s.check(err)
			s.put(name, 0, stored)
			s.put("has."+name, 0, nil)
			s.put("complete", 0, []byte("\x00\x00\x00\x00\x00\x00\x01\x02anchorIDandctime"))
			a, err := s.index().Look(s.Context(), Fresh{}, entryOfVersion1.Dir, Hash("file"), false)
			if err != nil || a.Holder != entryOfVersion1 || !a.Complete {
				s.Errorf("%s: got %+v, %v", name, a, err)
			}
			l, err := List(s.Context(), s.client, s.dir)
			s.check(err)
			if walked, err := l.LastWalk(s.Context(), s.client); walked != (Walk{0x102, [16]byte([]byte("anchorIDandctime"))}) {
				s.Errorf("the last walk is %#x, %v", walked, err)
			}
			s.put("v2.journal.aaaaaaaaaaaaaaaa", 0, nil)
			if _, err := List(s.Context(), s.client, s.dir); err == nil || !strings.Contains(err.Error(), "newer fusenfs") {
				s.Errorf("a part of version 2 gave %v", err)
			}
		})
	}
}

func TestLastNameIsStoredBesideTheFields(t *testing.T) {
	e := entryOfVersion1
	e.Kind, e.Last = Unnamed, true
	stored := e.Append(nil)
	if read, _ := Decode(stored); stored[57] != 0x0f || read != e {
		t.Errorf("%x reads as %+v", stored, read)
	}
}
