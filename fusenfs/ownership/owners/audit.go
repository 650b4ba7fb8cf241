package owners

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// renewalsPerWalk keeps a walk short, since each renewal is a stable write.
const renewalsPerWalk = 10_000

// Audit follows one walk of the volume, and finds the restores that no single record shows.
// Pods give every new file a record. So a file that has none, and that the last walk did
// not meet without one, was put there on the server. It is safe for concurrent use.
type Audit struct {
	table     *Table
	directory *directory // nil if nothing is stored
	last      *seen      // nil if there is nothing to compare with

	mu           sync.Mutex
	this         seen
	newcomer     string
	renewalsLeft int
	probed       bool
}

// Audit begins one. It reads what the last one saved.
func (t *Table) Audit(ctx context.Context) (*Audit, error) {
	a := &Audit{table: t}
	err := t.inDirectory(ctx, false, func(ctx context.Context, f *directory) (err error) {
		a.directory = f
		a.last, err = f.readSeen(ctx)
		return err
	})
	if errors.Is(err, errAbsent) {
		return &Audit{table: t}, nil
	} else if err != nil {
		return nil, fmt.Errorf("reading %s/%s: %w", directoryPath, seenName, err)
	}
	a.this.began = t.pages.serverTime()
	if t.era == a.directory.era {
		a.this.era, a.probed = t.era, true
	}
	if !t.config.ReadOnly {
		a.renewalsLeft = renewalsPerWalk
	}
	return a, nil
}

// Owner is Get for a file that the walk has met. It fails with ErrOwnerLost if a restore has cost the file its owner.
func (a *Audit) Owner(ctx context.Context, path string, file nfs.Entry, listed time.Time) (ownership.Owner, error) {
	t := a.table
	r, displaced, err := t.inspect(ctx, file, t.freshSince(time.Now(), file.Attr, listed))
	if err != nil {
		return ownership.Owner{}, err
	}
	if r.nonce == 0 {
		if r, err = a.explainAbsence(ctx, path, file, displaced); err != nil {
			return ownership.Owner{}, err
		}
	}
	o, err := t.show(ctx, r, file.Attr)
	if err != nil {
		return ownership.Owner{}, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if r.nonce == 0 {
		a.this.addUnrecorded(file)
		return o, nil
	}
	if o != t.epoch().show(t.unrecorded(file.Attr)) {
		a.this.addPath(path)
	}
	a.renew(ctx, file, r)
	return o, nil
}

// explainAbsence looks into a file for which no record was found. It returns the record, if that was only late.
func (a *Audit) explainAbsence(ctx context.Context, path string, file nfs.Entry, displaced bool) (record, error) {
	unmet := a.last != nil && !a.last.hadNoRecord(file, a.directory.era)
	replaced := unmet && a.last.has(pathKey(path))
	// The last walk may have missed an old file whose directory was being moved.
	newcomer := unmet && nanoseconds(file.Attr.Ctime) >= a.last.began && a.Newcomer() == ""
	if !displaced && !replaced && !newcomer {
		return record{}, nil
	}
	r, found, err := a.table.awaitRecord(ctx, file)
	switch {
	case err != nil || found == notAbsent:
		return r, err
	case found == slotTaken:
		return r, displacedError(file)
	case replaced:
		return r, fmt.Errorf("a file with a stored owner had this path at the last walk, and this one has none: %w", ErrOwnerLost)
	case newcomer:
		a.mu.Lock()
		defer a.mu.Unlock()
		a.newcomer = path
	}
	return r, nil
}

// Newcomer returns the path of a file that has come since the last walk, and that no pod made. It is empty if there is none.
func (a *Audit) Newcomer() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.newcomer
}

// renew gives a record a mark that this mount can compare. It needs a.mu.
// After a failure the records stay as good as they were, and the next walk tries again.
func (a *Audit) renew(ctx context.Context, file nfs.Entry, r record) {
	t, f := a.table, a.directory
	if a.renewalsLeft == 0 || r.mark.era == f.era || file.Attr.FileID == f.rootID {
		return
	}
	if !a.probed {
		a.probed = true
		if root, err := t.findRoot(ctx); err == nil {
			_, a.this.era, _ = f.probe(ctx, root.Handle)
		}
	}
	if a.this.era == 0 {
		a.renewalsLeft = 0
		return
	}
	a.renewalsLeft--
	// The file's handle is of the directory's era if it works between two uses of the directory's.
	if _, err := f.client.GetAttr(ctx, file.Handle); err != nil {
		return
	}
	r.mark = mark{f.era, shortHash(file.Handle)}
	s, data := slotOf(file.Attr.FileID), r.encode()[eraAt:uidAt]
	if err := f.write(ctx, s.page, s.recordOffset()+eraAt, data); err != nil {
		a.renewalsLeft = 0
		return
	}
	t.pages.patch(s.page, s.recordOffset()+eraAt, data)
}

// Save ends the audit of a whole walk that found no owner lost.
func (a *Audit) Save(ctx context.Context) error {
	if a.directory == nil {
		return nil
	}
	// This does not follow the directory's path: after an import, what the walk saw is of other records.
	if err := a.directory.writeSeen(ctx, &a.this); err != nil && !errors.Is(err, nfs.ErrStale) && !errors.Is(err, nfs.ErrNoEnt) {
		return fmt.Errorf("writing %s/%s: %w", directoryPath, seenName, err)
	}
	return nil
}
