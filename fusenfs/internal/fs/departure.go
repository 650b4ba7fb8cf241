package fs

import (
	"context"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

// A replayed unlink or rename cannot find out which file its first run took a name from: that file may be gone,
// and the name another's. If no entry says that it left, a copy of the volume gives its owner to the next file
// of that name. So a request records each file before the call, and a replay goes on with the same ones.

// promptAnswer is how long a call may take for its answer to tell when it ran.
const promptAnswer = time.Second

// role is the part that a file has in a request.
type role uint64

const (
	asVictim role = iota // loses its name to an unlink, an rmdir or a rename over it
	asSource             // of a rename
)

type departureKey struct {
	unique uint64
	role   role
}

// departure is the record of a file that is about to lose a name.
type departure = state.Typed[departureRecord]

// restoreDepartures keeps those of the requests that will be replayed.
func restoreDepartures(fs *FS) {
	for d := range state.All[departureRecord](fs.store, departureKind) {
		key := departureKey{d.Fields().unique, d.Fields().role}
		if request := fs.journal.Begin(key.unique); request.Replayed {
			fs.departures.put(key, d)
			request.Keep(func() {
				fs.departures.delete(key)
				d.Free()
			})
		} else {
			d.Free()
		}
	}
}

// recall returns the file that an earlier run of this request had found at a place, if it got that far.
func recall(r request, at place, as role) (f namedFile, recalled bool) {
	if !r.Replayed {
		return f, false
	}
	d := r.fs.departures.get(departureKey{r.Unique, as})
	if d.IsZero() {
		return f, false
	}
	saved := d.Fields()
	attr := nfs.Attr{FileID: saved.fileID, Type: nfs.FileType(saved.fileType), Nlink: uint32(saved.links), Size: saved.size}
	f = namedFile{at: at, entry: nfs.Entry{Handle: nfs.Handle(d.Tail()), Attr: attr}, doubted: true, recalled: d}
	f.node = r.fs.nodes.find(f.entry)
	return f, true
}

// owner returns what the first run knew. It counts as just read, since the file's record may be another's by now.
func (d *departureRecord) owner() ownership.Cached {
	return ownership.Cached{
		Owner:  ownership.Owner{UID: uint32(d.uid), GID: uint32(d.gid), Mode: uint32(d.mode)},
		Key:    ownership.Key{FileID: d.keyFileID, Nonce: uint32(d.keyNonce)},
		ByName: d.byName != 0, Sought: true, Generation: d.generation, ReadAt: time.Now(),
	}
}

// depart is unnaming for the file that has this role in the request, or for the lack of one.
func (f namedFile) depart(r request, as role) (departed func(nfs.DirChange), err error) {
	file := f
	if as == asSource {
		file.entry.Attr.Nlink++ // so that this is not its last name
	}
	owner, unnamed, err := file.unnamingWithOwner(r, !f.recalled.IsZero())
	if err != nil {
		return nil, err
	}
	d := f.recalled
	if d.IsZero() {
		if d, err = f.recordDeparture(r, as, owner); err != nil {
			return nil, err
		}
	}
	began := r.fs.clock.Now()
	return func(change nfs.DirChange) {
		if change.After == nil && (!f.recalled.IsZero() || !r.fs.clock.Within(began, promptAnswer)) {
			// By the present time, the file would seem to have had the name after those that have got it since.
			change.After = &nfs.Attr{Ctime: nfs.TimeOf(time.Unix(0, d.Fields().time))}
		}
		if d.Fields().noted.Load() == 0 {
			unnamed(change)
			d.Fields().noted.Store(1)
		}
	}, nil
}

func (f namedFile) recordDeparture(r request, as role, owner ownership.Cached) (departure, error) {
	attr := f.entry.Attr
	fields := departureRecord{
		unique: r.Unique, role: as, time: max(r.fs.clock.ServerTime(), attr.Ctime.Std().UnixNano()),
		fileID: attr.FileID, fileType: uint64(attr.Type), links: uint64(attr.Nlink), size: attr.Size,
		uid: uint64(owner.UID), gid: uint64(owner.GID), mode: uint64(owner.Mode),
		keyFileID: owner.Key.FileID, keyNonce: uint64(owner.Key.Nonce), generation: owner.Generation,
	}
	if owner.ByName {
		fields.byName = 1
	}
	if attr.Ctime.Nsec == 0 {
		fields.time -= fields.time % int64(time.Second) // as this server would stamp it
	}
	d, err := state.Put(r.fs.store, departureKind, &fields, string(f.entry.Handle))
	r.Keep(d.Free)
	return d, err
}

// unnaming comes before the file loses a name that the request itself has given it, and unnamed after that has succeeded.
func (f namedFile) unnaming(r request) (unnamed func(nfs.DirChange)) {
	_, unnamed, _ = f.unnamingWithOwner(r, true)
	return unnamed
}

func (f namedFile) unnamingWithOwner(r request, begun bool) (owner ownership.Cached, unnamed func(nfs.DirChange), err error) {
	if f.entry.Handle == "" {
		return owner, func(nfs.DirChange) {}, nil
	}
	err = readBeforeRemoval(r, begun, func(ctx context.Context) (err error) {
		owner, unnamed, err = r.fs.owners.Unnaming(ctx, f.forModel())
		return err
	})
	return owner, unnamed, err
}

// readBeforeRemoval has the ownership model read what it needs to write a removal down. Without that, the file's
// owner could pass to the next one with its id or its name. So a failure stops the removal. One that
// has begun cannot be taken back: it tries for a few seconds, and then goes on.
func readBeforeRemoval(r request, begun bool, read nfsCall) error {
	const tries, pause = 5, time.Second
	if !begun {
		return r.run(read)
	}
	err := r.run(func(ctx context.Context) error {
		for try := 1; ; try++ {
			err := read(ctx)
			if err == nil || try == tries {
				return err
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
				return err
			}
		}
	})
	if err != nil {
		r.fs.log.Warn("could not read the stored owner of a file that has lost a name; a file that another client makes could get it", "error", err)
	}
	return nil
}
