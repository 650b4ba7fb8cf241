package names

import (
	"maps"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

const (
	// window is how far the times of entries can be trusted to order them. A server's clock can
	// be coarse, and a mount only reckons the time of an intent.
	window = int64(10 * time.Second)
	// tick is the longest that a server goes on stamping changes alike.
	tick = int64(2 * time.Second)
	// fineTick is the like where times have fractions of a second. It allows for those that a mount has reckoned.
	fineTick = int64(100 * time.Millisecond)
)

// tickAt returns the tick of the clock that gave a time.
func tickAt(stamp int64) int64 {
	if stamp%int64(time.Second) == 0 {
		return tick
	}
	return fineTick
}

// TakeOverAfter is how old an intent is when its maker's record can no longer be on its way.
const TakeOverAfter = 45 * time.Second

// History is what the entries of one name come to.
type History struct {
	// Holder is about the file that has the name, or else had it last. Its Kind is zero if there is none.
	Holder Entry
	// Held says that no entry takes the name from Holder.
	Held bool
	// Intents are the open and the withdrawn ones, oldest first.
	Intents []Entry
	// Moving are the links and renames whose outcome is not known, newest first.
	Moving []Entry

	stayed  []Entry
	meant   []Entry // all intents, closed ones too
	implied []Entry // the Named that no maker has written
	recent  []Entry // the Named and Unnamed within the window, and the Named that one of their files came into it with
}

// historyOf sorts entries. Within the window it counts how often each file got and lost the name,
// which needs no order.
func historyOf(entries []Entry) (h History) {
	h.implied = impliedBy(entries)
	entries = append(slices.Clip(entries), h.implied...)
	slices.SortFunc(entries, byTime)
	entries = slices.Compact(entries)
	closed, inWindow := map[uint32]Kind{}, map[ownership.Key]bool{}
	var older []Entry // of the files in the window
	for _, e := range slices.Backward(entries) {
		switch e.Kind {
		case Named, Unnamed:
			if closed[e.File.Nonce] = e.Kind; len(h.recent) == 0 || e.Time > h.recent[0].Time-window {
				h.recent, inWindow[e.File] = append(h.recent, e), true
			} else if inWindow[e.File] {
				older = append(older, e)
			}
		case Withdrawn:
			closed[e.File.Nonce] = max(closed[e.File.Nonce], Withdrawn)
		case Moving:
			h.Moving = append(h.Moving, e)
		case Intent:
			h.meant = append(h.meant, e)
		case Stayed:
			h.stayed = append(h.stayed, e)
		case Missing:
			if h.Holder.Kind == 0 {
				h.Holder = e
			}
		default:
		}
	}
	h.recent = append(h.recent, heldAtEnd(older)...) // a file that had the name already has one loss to spare
	for _, e := range entries {
		if by := closed[e.File.Nonce]; e.Kind == Intent && by == 0 || e.Kind == Withdrawn && by == Withdrawn {
			h.Intents = append(h.Intents, e)
		}
	}
	if len(h.recent) > 0 {
		h.Holder = h.recent[0]
		h.stayed = slices.DeleteFunc(h.stayed, h.overtaken)
	}
	balance := h.balances()
	h.Moving = h.stillMoving(balance)
	if i := slices.IndexFunc(h.recent, func(e Entry) bool { return e.Kind == Named && balance[e.File] > 0 }); i >= 0 {
		h.Holder, h.Held = h.recent[i], true
	}
	return h
}

// heldAtEnd returns the last Named of each file that these entries leave with the name. Both are newest first.
// A file's latest tick decides, unless the file came and went in it equally often, in an order that nothing tells.
func heldAtEnd(entries []Entry) (held []Entry) {
	type tally struct {
		time    int64
		balance int
		named   Entry
	}
	files := map[ownership.Key]tally{}
	for _, e := range entries {
		t := files[e.File]
		if t.balance != 0 && e.Time != t.time {
			continue
		}
		if t.time = e.Time; e.Kind == Unnamed {
			t.balance--
		} else if t.balance++; t.named.Kind == 0 {
			t.named = e
		}
		files[e.File] = t
	}
	for _, t := range files {
		if t.balance > 0 {
			held = append(held, t.named)
		}
	}
	slices.SortFunc(held, func(a, b Entry) int { return byTime(b, a) })
	return held
}

// impliedBy returns a Named for each intent whose file has left or regained the name, and has no entry for first
// getting it. Its maker writes that only with its next entry, and may have died before.
func impliedBy(entries []Entry) (implied []Entry) {
	var open map[uint32]Entry // by nonce
	for _, e := range entries {
		if e.Kind == Intent {
			if open == nil {
				open = map[uint32]Entry{}
			}
			open[e.File.Nonce] = e
		}
	}
	for _, e := range entries {
		made, isOpen := open[e.File.Nonce]
		switch {
		case !isOpen:
		case e.Kind == Named && e.Salt == 0:
			delete(open, e.File.Nonce)
		case e.Kind == Named || e.Kind == Unnamed:
			made.Kind, made.File, made.Time, made.Salt = Named, e.File, min(made.Time, e.Time), 0
			open[e.File.Nonce] = made
		}
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(open)), Entry.IsIntent)
}

// balances returns how much more often each file got the name than it lost it. A Named with no salt
// is a create's or a walk's, and several of those in a row tell of the same time that it got it.
func (h History) balances() map[ownership.Key]int {
	balance, counted := map[ownership.Key]int{}, map[ownership.Key]bool{}
	for _, e := range h.recent {
		switch {
		case e.Kind == Unnamed:
			balance[e.File]--
		case e.Salt != 0 || !counted[e.File]:
			balance[e.File]++
		}
		counted[e.File] = e.Kind == Named && e.Salt == 0
	}
	return balance
}

// stillMoving drops the moves that are closed, and those whose file has lost the name again.
func (h History) stillMoving(balance map[ownership.Key]int) []Entry {
	if len(h.Moving) == 0 {
		return nil
	}
	type move struct {
		file ownership.Key
		salt uint16
	}
	closed, latest := map[move]bool{}, map[ownership.Key]int64{}
	for _, e := range slices.Concat(h.recent, h.stayed) {
		if closed[move{e.File, e.Salt}] = true; e.Kind != Stayed {
			latest[e.File] = max(latest[e.File], e.Time)
		}
	}
	return slices.DeleteFunc(h.Moving, func(e Entry) bool {
		// A loss from before the move is none of its own, although counting has one too many where a removal hit another file.
		lostAgain := balance[e.File] < 0 && e.Time <= latest[e.File]+tickAt(latest[e.File])
		return closed[move{e.File, e.Salt}] || lostAgain || latest[e.File] > e.Time+tick || h.overtaken(e)
	})
}

// essence returns as few entries as mean the same, also together with those of other parts. Two
// that cancel out must stay, since another part may repeat just one of them.
func (h History) essence() []Entry {
	kept := h.recent
	if h.Holder.Kind == Missing {
		kept = append(kept, h.Holder)
	}
	return slices.Concat(kept, h.Intents, h.Moving, h.stayed)
}

// overtaken reports whether the name has moved on since an intent.
func (h History) overtaken(intent Entry) bool {
	return h.Holder.Kind != 0 && h.Holder.Kind != Missing && intent.Time < h.Holder.Time-window
}

// Unfinished returns the intents that may yet have made the file with the name, oldest first.
func (h History) Unfinished() []Entry {
	return slices.DeleteFunc(slices.Clone(h.Intents), func(e Entry) bool { return e.Kind != Intent || h.overtaken(e) })
}

// MakerIsSilent reports whether other entries have closed a file's intent, and not yet the one that says that its record
// has landed. meant is the time of that intent, or up to a tick before.
func (h History) MakerIsSilent(file ownership.Key) (meant int64, silent bool) {
	i := slices.IndexFunc(h.implied, func(e Entry) bool { return e.File == file })
	if i < 0 {
		return 0, false
	}
	return h.implied[i].Time, true
}

// Evidence says how sure it is that an entry is about a file.
type Evidence int

// From the weakest.
const (
	None      Evidence = iota
	Disputed           // mounts that have all gone meant to make it, with different owners
	ByName             // nothing speaks against it
	Birthmark          // the file shows that the intent made it
)

// Match returns the entry about the file that has the name now. An open intent may have lost
// to the Holder or have followed it; hasRecord says that the Holder's record fits the file.
func (h History) Match(attr nfs.Attr, hasRecord bool) (Entry, Evidence) {
	intents := slices.DeleteFunc(slices.Clone(h.Intents), func(e Entry) bool { return e.Type != attr.Type })
	if i := slices.IndexFunc(intents, func(e Entry) bool { return e.Marks(attr) }); i >= 0 {
		return intents[i], Birthmark
	}
	// A pod may have removed a file, and another kept it open, before its record has landed.
	if i := slices.IndexFunc(h.meant, func(e Entry) bool { return e.Marks(attr) }); i >= 0 {
		find := func(kind Kind) int {
			key := ownership.Key{FileID: attr.FileID, Nonce: h.meant[i].File.Nonce}
			return slices.IndexFunc(h.recent, func(e Entry) bool { return e.Kind == kind && e.File == key && !slices.Contains(h.implied, e) })
		}
		switch named := find(Named); {
		case find(Unnamed) < 0:
		case named < 0:
			return h.meant[i], Birthmark
		case h.Holder.File.FileID != attr.FileID: // on a full share it never got a record
			return h.recent[named], ByName
		}
	}
	// The Holder has left the name, although the mount that took it away may have died before it could say so.
	if slices.ContainsFunc(intents, func(e Entry) bool { return e.FoundFreeAfter(h.Holder.Time, attr) }) {
		h.Held = false
	}
	fits := h.Holder.Kind != 0 && h.Holder.Type == attr.Type
	// Only a new symlink, which has no birthmark, could have this id and not be that file.
	if attr.Type != nfs.Symlink || len(intents) == 0 || !IsUntouched(attr) {
		known := append(slices.Clip(h.Moving), h.Holder)
		if h.Holder.File.FileID != attr.FileID { // or else that has the file's latest key
			known = append(known, h.recent...)
		}
		for _, e := range known {
			if e.File.FileID == attr.FileID && e.Type == attr.Type && (e.Kind == Moving || e.File.Nonce == 0 && (h.Held && e == h.Holder || len(intents) == 0)) {
				return e, ByName
			}
		}
	}
	// Its record may have been withdrawn. An intent from before it got the name is then most likely an earlier file's.
	isHolder := h.Holder.File.FileID == attr.FileID && !IsUntouched(attr) && !slices.ContainsFunc(intents, func(e Entry) bool { return e.Time >= h.Holder.Time })
	if fits && h.Held && (hasRecord || isHolder) {
		return h.Holder, ByName
	}
	var open, refused []Entry
	for _, e := range slices.Backward(intents) {
		switch ctime := attr.Ctime.Std().UnixNano(); {
		case ctime < e.Time-tick, h.overtaken(e):
			// The intent is for another file.
		case e.Kind == Intent:
			open = append(open, e)
		case IsUntouched(attr) && ctime < e.Time+window:
			// A server that dies before it sets the birthmark refuses the same create when it is sent again.
			refused = append(refused, e)
		}
	}
	own, isOwn := h.stillAbout(attr)
	switch {
	case len(open) > 0:
		if slices.ContainsFunc(open, func(e Entry) bool { return e.Time > open[0].Time-tick && e.Owner != open[0].Owner }) {
			return open[0], Disputed
		}
		return open[0], ByName
	case isOwn:
		return own, ByName
	case len(refused) > 0 && (!fits || !h.Held):
		return refused[0], ByName
	case fits:
		return h.Holder, ByName
	}
	return Entry{}, None
}

// stillAbout returns the latest entry with a file's id, if that file got the name last or was the last to move
// on from it. An older one proves nothing, since a file that is put back may get the id of any that has gone.
func (h History) stillAbout(attr nfs.Attr) (Entry, bool) {
	i := slices.IndexFunc(h.recent, func(e Entry) bool { return e.File.FileID == attr.FileID && e.Type == attr.Type })
	if i < 0 || h.recent[i].Time < h.Holder.Time {
		return Entry{}, false
	}
	e := h.recent[i]
	return e, e.Kind == Named || !h.Held && !e.Last && attr.Type != nfs.Directory
}

// Marks reports whether a file has the birthmark of this intent, as far as its server keeps times.
func (e Entry) Marks(attr nfs.Attr) bool {
	mark, atime := int64(e.File.FileID), attr.Atime.Std().UnixNano()
	return mark != 0 && e.Type == attr.Type && (atime == mark || atime == mark/100*100 || atime == mark/1000*1000)
}

// IsUntouched reports whether a file's times are as its server set them when it made the file.
// A symlink may have been followed, since nothing else would tell a new one.
func IsUntouched(attr nfs.Attr) bool {
	return attr.Mtime == attr.Ctime && (attr.Atime == attr.Mtime || attr.Type == nfs.Symlink)
}

// latestChanges returns the Changed entries that no later one overrides, oldest first.
func latestChanges(entries []Entry) (latest []Entry) {
	slices.SortFunc(entries, byTime)
	var set Fields
	for _, e := range slices.Backward(entries) {
		if e.Fields&^set != 0 {
			set |= e.Fields
			latest = append(latest, e)
		}
	}
	slices.Reverse(latest)
	return latest
}
