package fusenfs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/options"
)

// afterLingering is for giving the server its state back, if it is there.
const afterLingering = 5 * time.Second

var (
	errHandedOver   = errors.New("left to the next process")
	errEarlierMount = errors.New("an earlier mount is still saving its data; try again when the server answers")
)

// mustLinger tries for up to limit to save what is buffered, and reports whether more time is needed.
func (m *Mount) mustLinger(ctx context.Context, limit time.Duration) bool {
	if m.host.config.KeepUnsaved <= 0 {
		return false
	}
	if m.fs.Outage() != nil || m.fs.Lingering() {
		limit = min(limit, 100*time.Millisecond) // enough to see whether there is anything
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return m.fs.Drain(ctx) != nil && ctx.Err() != nil
}

// linger keeps trying, with the mount's state still in the holder.
func (m *Mount) linger() (handedOver bool) {
	m.log.Warn("unmounted with unsaved data, which is kept until the server takes it", "for", m.host.config.KeepUnsaved, "outage", m.fs.Outage())
	err := m.fs.Linger(m.host.lingering, m.host.config.KeepUnsaved, m.hide)
	return err != nil && errors.Is(context.Cause(m.host.lingering), errHandedOver)
}

// lingers reports whether the mount is unmounted and still at work.
func (m *Mount) lingers() bool {
	select {
	case <-m.done:
		return false
	default:
		return m.hidden.Err() != nil
	}
}

// awaitLingering keeps a new mount from starting before an earlier one has saved its data,
// which the new one's pods must find.
func (h *Host) awaitLingering(ctx context.Context, point string, source options.Source) error {
	for _, m := range h.lingeringBefore(point, source) {
		if _ = m.await(ctx); ctx.Err() != nil { // it has logged its own failure
			return fmt.Errorf("mount %s: %w: %w", source, errEarlierMount, errors.Join(m.fs.Outage(), ctx.Err()))
		}
	}
	return nil
}

func (h *Host) lingeringBefore(point string, source options.Source) []*Mount {
	return slices.DeleteFunc(h.served(), func(m *Mount) bool {
		return m.point != point && m.Spec().Source != source || !m.fs.Lingering()
	})
}
