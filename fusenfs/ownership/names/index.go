package names

import (
	"context"
	"errors"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

const (
	pagesKept = 64 // of each segment, unless one directory fills more
	idleAfter = 30 * time.Second
	// mostAliases bounds the keys of a directory that was put back again and again.
	mostAliases = 8
)

// Index answers from all the parts in a directory. It holds the journals in memory and a few pages
// of each segment, and drops them when it is idle. It is safe for concurrent use.
type Index struct {
	client nfs.Client
	dir    nfs.Handle
	clock  *coherence.Clock
	whole  bool

	turn    chan struct{} // holds a token while nobody uses what follows
	view    *view
	damaged []string
	idle    *time.Timer
}

type view struct {
	Listing
	sent, received time.Time
	serverTime     int64 // had passed when the listing was asked for

	segments map[string]*segment
	whole    bool
	merged   []byte            // all the segments as one, once a whole index has needed them
	read     map[string]uint64 // how far each journal was
	holed    map[string]bool
	recent   map[position][]Entry
	open     []Entry // the open intents among those
}

// NewIndex reads nothing yet. With whole it reads all segments at its first search and keeps them, for a walk that needs all.
func NewIndex(c nfs.Client, dir nfs.Handle, clock *coherence.Clock, whole bool) *Index {
	x := &Index{client: c, dir: dir, clock: clock, whole: whole, turn: make(chan struct{}, 1)}
	x.turn <- struct{}{}
	return x
}

// Fresh says how recent an answer must be. The zero Fresh takes any.
type Fresh struct {
	Since time.Time
	// Ctime, unless zero, is a time of the server's after which an older answer will do as well.
	Ctime int64
}

// Answer is what the entries say of one name.
type Answer struct {
	History
	// Open holds the open intents in all journals, whatever their names.
	Open     []Entry
	Complete bool
	Lost     []string
	// Read is when the last entry arrived. A record that it speaks of was stable by then.
	Read time.Time
}

// Look returns the history of a name, or of none if that is zero. With former, it includes the
// directory's earlier keys.
func (x *Index) Look(ctx context.Context, fresh Fresh, dir ownership.Key, name uint64, former bool) (a Answer, err error) {
	err = x.use(ctx, fresh, func(v *view) error {
		var entries []Entry
		for keys, i := []ownership.Key{dir}, 0; name != 0 && i < min(len(keys), mostAliases); i++ {
			found, err := v.find(ctx, keys[i], name)
			if entries = append(entries, found...); err == nil && former {
				found, err = v.find(ctx, keys[i], formerlyName)
				for _, alias := range found {
					keys = append(keys, alias.File)
				}
			}
			if err != nil {
				return err
			}
		}
		a = Answer{History: historyOf(entries), Open: v.open, Complete: v.Complete(), Lost: v.Lost, Read: v.received}
		return nil
	})
	return a, err
}

// OwnerOf returns the owner in an entry, with the file's later chowns and chmods.
func (x *Index) OwnerOf(ctx context.Context, e Entry) (o Owner, err error) {
	if e.File.Nonce == 0 || e.IsIntent() {
		return e.Owner, nil
	}
	err = x.use(ctx, Fresh{}, func(v *view) error {
		changes, err := v.find(ctx, e.File, changedName)
		o = e.Owner
		for _, change := range latestChanges(changes) {
			o = o.With(change.Owner, change.Fields)
		}
		return err
	})
	return o, err
}

// use runs work on a view that is fresh enough, and again if a part was folded away or is damaged.
func (x *Index) use(ctx context.Context, fresh Fresh, work func(*view) error) (err error) {
	select {
	case <-x.turn:
	default:
		if err := interrupt.Await(ctx, x.client, x.turn); err != nil {
			return err
		}
	}
	defer x.release()
	for tries := 0; tries < 3; {
		if v := x.view; v == nil || v.sent.Before(fresh.Since) && (fresh.Ctime == 0 || v.serverTime < fresh.Ctime+tick) {
			err = x.refresh(ctx)
		} else {
			err = nil
		}
		if err == nil {
			err = work(x.view)
		}
		if name, damaged := errors.AsType[damagedError](err); damaged {
			x.damaged = append(x.damaged, string(name))
		} else if tries++; !errors.Is(err, nfs.ErrStale) {
			break
		}
		x.view = nil
	}
	return err
}

func (x *Index) release() {
	switch {
	case x.whole:
	case x.idle != nil:
		x.idle.Reset(idleAfter)
	default:
		x.idle = time.AfterFunc(idleAfter, func() {
			select {
			case <-x.turn:
				x.view = nil
				x.turn <- struct{}{}
			default:
			}
		})
	}
	x.turn <- struct{}{}
}

// refresh reads what the journals have gained. If a part has been folded it starts anew, from a
// second listing: the first may have missed the part that took its place.
func (x *Index) refresh(ctx context.Context) error {
	sent, serverTime := time.Now(), x.clock.ServerTime()
	l, err := List(ctx, x.client, x.dir)
	if err != nil {
		return err
	}
	v := x.view
	if x.view = nil; v == nil {
		v = &view{whole: x.whole, segments: map[string]*segment{}, read: map[string]uint64{}, holed: map[string]bool{}, recent: map[position][]Entry{}}
	}
	for _, known := range v.parts {
		if !slices.ContainsFunc(l.parts, func(p part) bool { return p.Name == known.Name }) {
			return x.refresh(ctx)
		}
	}
	open := slices.Clone(v.open)
	for _, p := range l.parts {
		switch {
		case slices.Contains(x.damaged, p.Name):
			l.Lost = append(l.Lost, p.Name)
		case p.isJournal():
			x.clock.Saw(p.Attr.Ctime, x.clock.Now())
			read, err := readJournal(ctx, x.client, p, v.read[p.Name])
			if err != nil {
				return err
			}
			v.read[p.Name], v.holed[p.Name] = read.end, v.holed[p.Name] || read.holed
			// A walk that has made up for the hole takes the witness away.
			if v.holed[p.Name] && p.witnessed {
				l.Lost = append(l.Lost, p.Name)
			}
			for _, e := range read.entries {
				if v.recent[e.position()] = append(v.recent[e.position()], e); e.Kind == Intent {
					open = append(open, e)
				}
			}
		case v.segments[p.Name] == nil:
			v.segments[p.Name] = &segment{part: p, client: x.client, pages: map[uint64][]byte{}, starts: map[uint64]position{}}
			v.merged = nil
		}
	}
	v.open = v.stillOpen(open)
	v.Listing, v.sent, v.received, v.serverTime = l, sent, time.Now(), serverTime
	x.view = v
	return nil
}

func (v *view) stillOpen(intents []Entry) (open []Entry) {
	positions := map[position]bool{}
	for _, e := range intents {
		positions[e.position()] = true
	}
	for at := range positions {
		open = append(open, historyOf(slices.Clone(v.recent[at])).Intents...)
	}
	return slices.DeleteFunc(open, func(e Entry) bool { return e.Kind != Intent })
}

// find includes the entries from before the directory had a record, and so a nonce.
func (v *view) find(ctx context.Context, dir ownership.Key, name uint64) (found []Entry, err error) {
	at := position{dir.FileID, name}
	if found, err = v.findInSegments(ctx, slices.Clone(v.recent[at]), at); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(found, func(e Entry) bool { return e.Dir.Nonce != 0 && e.Dir.Nonce != dir.Nonce }), nil
}

// findInSegments merges those of a whole index first. Their number grows with the files, so a search of
// each for every file would make a restore's time grow with the square.
func (v *view) findInSegments(ctx context.Context, found []Entry, at position) (_ []Entry, err error) {
	if v.whole {
		if v.merged == nil {
			v.merged, err = mergeInMemory(ctx, v.segments)
		}
		found, _ = findIn(found, v.merged, at)
		return found, err
	}
	for _, s := range v.segments {
		if found, err = s.find(ctx, found, at); err != nil {
			return nil, err
		}
	}
	return found, nil
}
