package names

import (
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

func TestFileThatLeavesAnOldNameAndReturnsHoldsIt(t *testing.T) {
	old, visitor := ownership.Key{FileID: 1, Nonce: 1}, ownership.Key{FileID: 2, Nonce: 2}
	entries := []Entry{
		{Kind: Named, File: old, Time: window},
		{Kind: Unnamed, File: old, Time: 5 * window},
		{Kind: Named, File: visitor, Time: 5*window + 1},
		{Kind: Unnamed, File: visitor, Time: 5*window + 2},
		{Kind: Named, File: old, Time: 5*window + 2},
	}
	for _, when := range []string{"before", "after"} {
		h := historyOf(entries)
		if h.Holder.File != old || !h.Held {
			t.Errorf("%s a fold the holder is %v, held: %v", when, h.Holder.File, h.Held)
		}
		entries = h.essence()
	}
}

func TestHolderWithoutItsRecordGoesBeforeAnOlderIntent(t *testing.T) {
	regular := Owner{Type: nfs.Regular}
	holder := Entry{Kind: Named, File: ownership.Key{FileID: 7, Nonce: 2}, Owner: regular, Time: 2}
	h := historyOf([]Entry{{Kind: Intent, File: ownership.Key{FileID: 99_000, Nonce: 1}, Owner: regular, Time: 1}, holder})
	if e, _ := h.Match(nfs.Attr{Type: nfs.Regular, FileID: 7, Ctime: nfs.Time{Nsec: 3}}, false); e != holder {
		t.Errorf("the file is taken for %+v, want %+v", e, holder)
	}
}

func TestFileThatLostItsNameBeforeItsRecordLandedKeepsItsIntent(t *testing.T) {
	regular := Owner{Type: nfs.Regular}
	intent := Entry{Kind: Intent, File: ownership.Key{FileID: 99_000, Nonce: 1}, Owner: regular, Time: 1}
	h := historyOf([]Entry{
		intent,
		{Kind: Unnamed, File: ownership.Key{FileID: 7, Nonce: 1}, Owner: regular, Time: 2},
		{Kind: Named, File: ownership.Key{FileID: 8, Nonce: 2}, Owner: regular, Time: 3},
	})
	if e, _ := h.Match(nfs.Attr{Type: nfs.Regular, FileID: 7, Atime: nfs.Time{Nsec: 99_000}}, false); e != intent {
		t.Errorf("the file is taken for %+v, want %+v", e, intent)
	}
}

func TestTwoWalksThatFindOneFileCountOnce(t *testing.T) {
	found, made := ownership.Key{FileID: 1}, ownership.Key{FileID: 2, Nonce: 2}
	// A clock of whole seconds has put the removal and the create before the walks, which reckon their times.
	h := historyOf([]Entry{
		{Kind: Named, File: found, Time: 10}, {Kind: Named, File: found, Time: 20},
		{Kind: Unnamed, File: found, Salt: 1}, {Kind: Named, File: made},
	})
	if !h.Held || h.Holder.File != made {
		t.Errorf("the holder is %+v, and holds the name: %v", h.Holder, h.Held)
	}
}

func TestFileWithNoRecordGoesByItsOwnEntry(t *testing.T) {
	symlink := Owner{Type: nfs.Symlink}
	own, other := ownership.Key{FileID: 1, Nonce: 1}, ownership.Key{FileID: 2, Nonce: 2}
	refused := Entry{Kind: Withdrawn, File: ownership.Key{Nonce: 3}, Owner: symlink}
	left := Entry{Kind: Unnamed, File: own, Owner: symlink, Salt: 1}
	removed := left
	removed.Last = true
	for name, c := range map[string]struct {
		entries []Entry
		want    uint32
	}{
		"before a holder with another id": {[]Entry{{Kind: Named, File: other, Owner: symlink}, left, {Kind: Named, File: own, Owner: symlink, Time: 1, Salt: 1}}, 1},
		"before a refused create":         {[]Entry{{Kind: Named, File: own, Owner: symlink}, left, refused}, 1},
		"unless that was put back since":  {[]Entry{{Kind: Named, File: own, Owner: symlink}, left, {Kind: Named, File: other, Owner: symlink}}, 2},
		"or removed since":                {[]Entry{{Kind: Named, File: own, Owner: symlink}, {Kind: Unnamed, File: other, Owner: symlink, Time: 1}, left}, 2},
		"unless it was removed":           {[]Entry{{Kind: Named, File: own, Owner: symlink}, removed, refused}, 3},
	} {
		if e, _ := historyOf(c.entries).Match(nfs.Attr{Type: nfs.Symlink, FileID: 1}, false); e.File.Nonce != c.want {
			t.Errorf("%s: got %+v", name, e)
		}
	}
}

func TestIntentStandsInForTheEntryThatDiedWithItsMaker(t *testing.T) {
	made, visitor := ownership.Key{FileID: 1, Nonce: 1}, ownership.Key{FileID: 2, Nonce: 2}
	for _, age := range []int64{-1, 4, 5 * window} { // a maker only reckons the time
		for _, makerLived := range []bool{false, true} {
			const now = 10 * window
			entries := []Entry{
				{Kind: Intent, File: ownership.Key{FileID: 99_000, Nonce: made.Nonce}, Time: now - age, Salt: 1},
				{Kind: Unnamed, File: made, Time: now, Salt: 7},
				{Kind: Named, File: visitor, Time: now},
				{Kind: Named, File: made, Time: now, Salt: 8},
				{Kind: Unnamed, File: visitor, Time: now, Salt: 9},
			}
			if makerLived {
				entries = append(entries, Entry{Kind: Named, File: made, Time: min(now, now-age+1)})
			}
			for _, when := range []string{"before", "after"} {
				h := historyOf(entries)
				if h.Holder.File != made || h.balances()[made] != 1 {
					t.Errorf("with an intent of age %d, %s a fold the holder is %v, and the counts are %v", age, when, h.Holder.File, h.balances())
				}
				entries = h.essence()
			}
		}
	}
}

func TestFileThatLeavesAndReturnsWithinATickAgainAndAgainHoldsItsName(t *testing.T) {
	file := ownership.Key{FileID: 1, Nonce: 1}
	entries := []Entry{{Kind: Named, File: file}}
	for round := range uint32(4) {
		now, visitor := int64(round+1)*2*window, ownership.Key{FileID: 2, Nonce: 2 + round}
		entries = append(entries,
			Entry{Kind: Unnamed, File: file, Time: now, Salt: 7}, Entry{Kind: Named, File: visitor, Time: now},
			Entry{Kind: Named, File: file, Time: now, Salt: 8}, Entry{Kind: Unnamed, File: visitor, Time: now, Salt: 9})
		h := historyOf(entries)
		for when, h := range map[string]History{"before": h, "after": historyOf(h.essence())} {
			if h.Holder.File != file || h.balances()[file] != 1 {
				t.Errorf("in round %d, %s a fold, the holder is %v and the counts are %v", round, when, h.Holder.File, h.balances())
			}
		}
	}
}

func TestFileThatLeftWithItsFirstRecordHasLeftUnderItsFormerKeyToo(t *testing.T) {
	bare, recorded := ownership.Key{FileID: 1}, ownership.Key{FileID: 1, Nonce: 1}
	h := historyOf([]Entry{{Kind: Named, File: bare, Salt: 7}, {Kind: Named, File: recorded, Time: 1}, {Kind: Unnamed, File: recorded, Time: 2, Salt: 8}})
	if e, found := h.LastThat(func(Entry) bool { return true }); found {
		t.Errorf("the name is still taken for that of %v", e.File)
	}
}

func TestMoveStaysOpenAfterAnEarlierRemovalThatWasCountedTwice(t *testing.T) {
	const before = 10*window + 1
	file := ownership.Key{FileID: 1, Nonce: 1}
	for after, want := range map[int64]int{fineTick / 2: 0, 5 * fineTick: 1} {
		h := historyOf([]Entry{
			{Kind: Named, File: file, Time: before}, {Kind: Unnamed, File: file, Time: before, Salt: 7}, {Kind: Unnamed, File: file, Time: before, Salt: 8},
			{Kind: Moving, File: file, Time: before + after, Salt: 9},
		})
		if len(h.Moving) != want {
			t.Errorf("%d ns after the removals, %d moves are open; want %d", after, len(h.Moving), want)
		}
	}
}
