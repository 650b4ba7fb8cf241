package owners

import (
	"context"
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// epoch is the latest fsGroup. It overrides every group and mode set under a lower number.
type epoch struct{ number, gid uint32 }

func (e epoch) pack() uint64 { return uint64(e.number)<<32 | uint64(e.gid) }

func unpackEpoch(packed uint64) epoch { return epoch{uint32(packed >> 32), uint32(packed)} }

func (t *Table) epoch() epoch { return unpackEpoch(t.current.Load()) }

func (e epoch) show(o names.Owner) ownership.Owner {
	if o.GIDEpoch < e.number {
		o.GID = e.gid
	}
	if o.ModeEpoch < e.number {
		o.Mode = ownership.GroupMode(o.Type, o.Mode)
	}
	return o.Owner
}

// store returns the stored owner that shows as o until the next fsGroup.
func (e epoch) store(fileType nfs.FileType, o ownership.Owner) names.Owner {
	o.Mode &= modeBitsMask
	return names.Owner{Owner: o, GIDEpoch: e.number, ModeEpoch: e.number, Type: fileType}
}

// ApplyGroup gives every file to the group as the kubelet's walk would, in one write.
// It changes nothing if that is the group that was applied last.
func (t *Table) ApplyGroup(ctx context.Context, gid uint32) error {
	done, err := t.serial.take(ctx, t.config.Client, readingEpoch)
	if err != nil {
		return err
	}
	defer done()
	if err := t.fetchEpoch(ctx); err != nil {
		return err
	}
	last := t.epoch()
	if last.number > 0 && last.gid == gid {
		return nil
	}
	if last.number >= max24 {
		return errors.New("the volume's fsGroup has changed as often as its records can count; `fusenfs owners export` and `import` start the count again")
	}
	next := epoch{last.number + 1, gid}
	err = t.inDirectory(ctx, true, func(ctx context.Context, f *directory) error {
		return f.writeEpoch(ctx, next)
	})
	if err != nil {
		return err
	}
	return t.adoptEpoch(next, time.Now())
}

// readEpoch makes sure that the epoch was read at or after from.
func (t *Table) readEpoch(ctx context.Context, from time.Time) error {
	if t.epochReadSince(from) {
		return nil
	}
	done, err := t.serial.take(ctx, t.config.Client, readingEpoch)
	if err != nil {
		return err
	}
	defer done()
	if t.epochReadSince(from) {
		return nil
	}
	return t.fetchEpoch(ctx)
}

func (t *Table) epochReadSince(from time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !t.epochRead.Before(from)
}

func (t *Table) fetchEpoch(ctx context.Context) error {
	var stored epoch
	sent := time.Now()
	err := t.inDirectory(ctx, false, func(ctx context.Context, f *directory) (err error) {
		stored, err = f.readEpoch(ctx)
		return err
	})
	if err != nil && !errors.Is(err, errAbsent) {
		return err
	}
	return t.adoptEpoch(stored, sent)
}

func (t *Table) adoptEpoch(e epoch, read time.Time) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.epochRead = read
	if t.current.Swap(e.pack()) == e.pack() {
		return nil
	}
	return t.saveSettings()
}

func (f *directory) readEpoch(ctx context.Context) (epoch, error) {
	b, err := metadir.ReadAt(ctx, f.client, f.header.Handle, epochAt, headerSize-epochAt)
	if len(b) < headerSize-epochAt {
		return epoch{}, err
	}
	return unpackEpoch(order.Uint64(b)), nil
}

func (f *directory) writeEpoch(ctx context.Context, e epoch) error {
	return metadir.WriteAt(ctx, f.client, f.header.Handle, epochAt, order.AppendUint64(nil, e.pack()))
}

// Group returns the group that was applied last, or nil.
func (t *Table) Group() *uint32 { return t.epoch().group() }

// GroupOf returns the group that had been applied last when an owner was read, or nil.
func GroupOf(c ownership.Cached) *uint32 { return unpackEpoch(c.Generation).group() }

func (e epoch) group() *uint32 {
	if e.number > 0 {
		return &e.gid
	}
	return nil
}

// LastGroup is Group, read afresh from the server.
func (t *Table) LastGroup(ctx context.Context) (*uint32, error) {
	err := t.readEpoch(ctx, time.Now())
	return t.Group(), err
}
