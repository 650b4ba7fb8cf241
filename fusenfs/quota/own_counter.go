package quota

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"strings"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	counterPrefix = "usage.mount-"
	// A mount that ends leaves its counter to the next, or a job run every minute would pile them up.
	freePrefix = "usage.free-"
	// A counter is padded, so that one write replaces all of it.
	counterSize = 256
)

func freeMark(counterName string) string {
	return freePrefix + strings.TrimPrefix(counterName, counterPrefix)
}

func (l *ledger) isFree(counterName string) bool {
	_, marked := l.files[freeMark(counterName)]
	return marked
}

// takeCounter succeeds for only one of the mounts that try.
func (l *ledger) takeCounter(ctx context.Context, name string) bool {
	_, err := l.client.Remove(ctx, l.dir, freeMark(name))
	return err == nil
}

func (l *ledger) releaseCounter(ctx context.Context) {
	if l.own.Name != "" {
		_, _ = metadir.EnsureFile(ctx, l.client, l.dir, freeMark(l.own.Name))
		l.own = nfs.DirEntry{}
	}
}

// nobodyWrites is true if no mount that is still running has changed the usage.
func (l *ledger) nobodyWrites() bool {
	for name := range l.counters {
		if !l.isFree(name) {
			return false
		}
	}
	return true
}

func (l *ledger) acquireCounter(ctx context.Context) (err error) {
	for name := range l.counters {
		// It may have been taken and left again since the last reading.
		var file counterFile
		if l.isFree(name) && l.takeCounter(ctx, name) && metadir.ReadJSON(ctx, l.client, l.files[name], &file) == nil {
			l.own, l.counters[name] = nfs.DirEntry{Name: name, Entry: l.files[name]}, file.counter
			return nil
		}
	}
	own := nfs.DirEntry{Name: counterPrefix + rand.Text()[:12]}
	if own.Entry, err = metadir.EnsureFile(ctx, l.client, l.dir, own.Name); err == nil {
		l.own = own
	}
	return err
}

// add puts change on this mount's counter.
func (l *ledger) add(ctx context.Context, change counter) error {
	if l.own.Name == "" {
		if err := l.acquireCounter(ctx); err != nil {
			return err
		}
	}
	total := l.counters[l.own.Name].plus(change)
	text, err := json.Marshal(counterFile{counter: total})
	if err != nil {
		return err
	}
	if err := metadir.WriteAt(ctx, l.client, l.own.Handle, 0, fmt.Appendf(nil, "%-*s\n", counterSize-1, text)); err != nil {
		return err
	}
	l.counters[l.own.Name] = total
	return nil
}
