package names

import (
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

func TestHolderThatCountingMisses(t *testing.T) {
	entry := func(kind Kind, id uint64, fileType nfs.FileType, time int64) Entry {
		return Entry{Kind: kind, File: ownership.Key{FileID: id, Nonce: 1}, Owner: Owner{Type: fileType}, Time: time, Salt: 1}
	}
	back := entry(Named, 2, nfs.Regular, 3)
	if e, _ := historyOf([]Entry{entry(Named, 1, nfs.Regular, 1), entry(Unnamed, 2, nfs.Regular, 2), back}).Returned(); e != back {
		t.Errorf("the file that came back is %+v, want %+v", e, back)
	}
	// A node that reckons its times gives the file that a rename replaced a later one than the rename.
	if e, _ := historyOf([]Entry{entry(Named, 1, nfs.Regular, 1), entry(Unnamed, 2, nfs.Regular, 2), back, entry(Unnamed, 4, nfs.Regular, 4)}).Returned(); e != back {
		t.Errorf("with a later removal, the file that came back is %+v, want %+v", e, back)
	}
	if e, _ := historyOf([]Entry{back, entry(Named, 3, nfs.Symlink, 4)}).LastThat(func(e Entry) bool { return e.Type == nfs.Regular }); e != back {
		t.Errorf("the last regular file is %+v, want %+v", e, back)
	}
}

func TestFileThatCameBackAndLeftAgainIsNoRivalOfANewOne(t *testing.T) {
	visitor, made := ownership.Key{FileID: 1, Nonce: 1}, ownership.Key{FileID: 2, Nonce: 2}
	back := Entry{Kind: Named, File: visitor, Salt: 2}
	h := historyOf([]Entry{
		{Kind: Named, File: visitor}, {Kind: Unnamed, File: visitor, Salt: 1}, back, {Kind: Unnamed, File: visitor, Salt: 3},
		{Kind: Named, File: made},
	})
	if rivals, _ := h.Rivals(); len(rivals) != 1 || rivals[0].File != made {
		t.Errorf("the rivals are %+v; want only the new file", rivals)
	}
	if got := h.CameBack(); len(got) != 1 || got[0] != back {
		t.Errorf("the files that came back are %+v; want %+v", got, back)
	}
}

func TestReplacedFileWithNoRecordDoesNotPassForItsSuccessor(t *testing.T) {
	const birthmark = 1234
	owner := func(mode uint32) Owner { return Owner{Owner: ownership.Owner{Mode: mode}, Type: nfs.Regular} }
	replaced := ownership.Key{FileID: 1, Nonce: 1}
	h := historyOf([]Entry{
		{Kind: Intent, File: ownership.Key{FileID: birthmark, Nonce: replaced.Nonce}, Owner: owner(0o600), Time: 1},
		{Kind: Named, File: replaced, Owner: owner(0o600), Time: 2},
		{Kind: Unnamed, File: replaced, Owner: owner(0o600), Time: 3, Salt: 1},
		{Kind: Named, File: ownership.Key{FileID: 2, Nonce: 2}, Owner: owner(0o666), Time: 3, Salt: 2},
	})
	if e, _ := h.Match(nfs.Attr{Type: nfs.Regular, FileID: replaced.FileID, Atime: nfs.Time{Nsec: birthmark}}, false); e.Mode != 0o600 {
		t.Errorf("the file is taken for %+v", e)
	}
}
