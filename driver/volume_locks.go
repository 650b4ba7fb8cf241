package driver

import (
	"context"
	"sync"

	"fusenfs.io/csi/driver/volume"
)

// volumeLocks has one lock for each volume in use. The zero value is ready.
type volumeLocks struct {
	held sync.Map // volume id to a channel that is closed on unlock
}

func (l *volumeLocks) lock(ctx context.Context, id string) (unlock func(), err error) {
	mine := make(chan struct{})
	for {
		other, taken := l.held.LoadOrStore(id, mine)
		if !taken {
			return func() {
				l.held.Delete(id)
				close(mine)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, volume.ErrBusy.Errorf("another call on this volume is still under way")
		}
	}
}
