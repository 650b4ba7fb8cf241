package quota

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
)

// Config is what a Tracker needs.
type Config struct {
	Client nfs.Client
	// Root finds the volume's root afresh. It is called again after ErrStale.
	Root     func(context.Context) (nfs.Entry, error)
	ReadOnly bool
	// Owners is nil under native ownership. Otherwise each walk also surveys them.
	Owners *owners.Table
	Log    *slog.Logger
}

// pace holds every interval, so that tests can shorten them.
type pace struct {
	busy, idle time.Duration // between refreshes, for a volume with a size
	unsized    time.Duration // the same for one without
	settle     time.Duration // until every mount has written its data and its counter
	walk       time.Duration // at least, between walks
	walkIfFull time.Duration // the same after a refusal, which may rest on a wrong estimate
	farewell   time.Duration // the longest that Close waits for the server
}

var normalPace = pace{
	busy: 2 * time.Second, idle: 10 * time.Second, unsized: 90 * time.Second,
	settle: 10 * time.Second, walk: 15 * time.Minute, walkIfFull: time.Minute, farewell: time.Second,
}

// Tracker is one mount's view of its claim. It is safe for concurrent use.
type Tracker struct {
	config  Config
	pace    pace
	stop    context.CancelFunc
	workers sync.WaitGroup
	active  chan struct{}
	loaded  chan struct{}
	loadErr error

	ledgerMu    turn // guards these three; taken before mu
	ledger      ledger
	nextSurvey  time.Time
	surveyPause time.Duration

	mu       sync.Mutex // never held while waiting for the server
	size     Size
	shared   amount  // the estimate at the last refresh
	unshared counter // this mount's changes since
	refused  bool    // since the last walk
	walking  bool
}

// Track starts to follow the volume's size and usage. It does not wait for the server.
func Track(config Config) *Tracker { return track(config, normalPace) }

func track(config Config, pace pace) *Tracker {
	if config.Log == nil {
		config.Log = slog.Default()
	}
	ctx, stop := context.WithCancel(context.Background())
	t := &Tracker{
		config: config, pace: pace, stop: stop, active: make(chan struct{}, 1), loaded: make(chan struct{}),
		ledger: ledger{client: config.Client, findRoot: config.Root}, ledgerMu: newTurn(),
	}
	t.workers.Go(func() { t.run(ctx) })
	return t
}

// Load waits for the first reading of size and usage. After an error, the Tracker keeps trying.
func (t *Tracker) Load(ctx context.Context) error {
	select {
	case <-t.loaded:
		return t.loadErr
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Grow counts a change in the length and number of files. It never blocks. Past an
// enforced size it counts nothing and returns nfs.ErrNoSpc.
func (t *Tracker) Grow(bytes, inodes int64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.size.Bytes > 0 {
		select {
		case t.active <- struct{}{}:
		default:
		}
		if !t.fits(bytes) {
			t.refused = true
			return nfs.ErrNoSpc
		}
	}
	t.unshared = t.unshared.plus(counter{
		Added:   amount{max(bytes, 0), max(inodes, 0)},
		Removed: amount{max(-bytes, 0), max(-inodes, 0)},
	})
	return nil
}

// Fits reports whether Grow would take so many bytes now.
func (t *Tracker) Fits(bytes int64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.fits(bytes)
}

func (t *Tracker) fits(bytes int64) bool {
	return t.size.Bytes <= 0 || !t.size.Enforce || bytes <= max(t.size.Bytes-t.used().Bytes, 0)
}

func (t *Tracker) used() amount {
	used := t.shared.plus(t.unshared.net())
	return amount{max(used.Bytes, 0), max(used.Inodes, 1)}
}

// Stat returns the claim's figures, or the share's if the volume has no size.
func (t *Tracker) Stat(share nfs.FSStat) nfs.FSStat {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.size.Bytes <= 0 {
		return share
	}
	used := t.used()
	free := uint64(max(t.size.Bytes-used.Bytes, 0))
	// Some servers report the largest number there is, which must not wrap.
	freeFiles := min(share.FreeFiles, 1<<62)
	return nfs.FSStat{
		TotalBytes: uint64(t.size.Bytes), FreeBytes: free, AvailBytes: min(free, share.AvailBytes),
		TotalFiles: uint64(used.Inodes) + freeFiles, FreeFiles: freeFiles, AvailFiles: min(share.AvailFiles, freeFiles),
	}
}

// Close stops the Tracker. It gives the server a second to take this mount's last changes.
func (t *Tracker) Close() {
	t.stop()
	t.workers.Wait()
	if t.config.Client.Outage() == nil {
		ctx, cancel := context.WithTimeout(context.Background(), t.pace.farewell)
		defer cancel()
		t.ledgerMu.Lock()
		defer t.ledgerMu.Unlock()
		if t.publish(ctx) == nil {
			t.ledger.releaseCounter(ctx)
		}
		t.ledger.releaseWalk(ctx)
	}
}

func (t *Tracker) run(ctx context.Context) {
	err := t.refresh(ctx)
	t.loadErr = err
	close(t.loaded)
	for first, failing := true, false; ctx.Err() == nil; first = false {
		if err != nil && !failing {
			t.config.Log.Warn("cannot follow the claim's size and usage", "error", err)
		}
		failing = err != nil
		t.mu.Lock()
		sized := t.size.Bytes > 0
		t.mu.Unlock()
		if !failing && (sized || !first || t.lacksSurvey()) {
			t.walkIfDue(ctx)
		}
		rest := t.pace.unsized
		if sized || failing || t.lacksSurvey() {
			rest = t.pace.idle
		}
		if !sleep(ctx, t.pace.busy, nil) || !sleep(ctx, rest-t.pace.busy, t.active) {
			return
		}
		err = t.refresh(ctx)
	}
}

// sleep returns false if ctx ended.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// refresh writes this mount's counter and reads everyone else's.
func (t *Tracker) refresh(ctx context.Context) error {
	t.ledgerMu.Lock()
	defer t.ledgerMu.Unlock()
	// A full share can refuse the counter, and an expansion must still arrive.
	publishErr := t.publish(ctx)
	if err := t.ledger.read(ctx); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.size, t.shared = t.ledger.size, t.ledger.census.estimate(t.ledger.counters)
	return publishErr
}

// publish needs t.ledgerMu.
func (t *Tracker) publish(ctx context.Context) error {
	t.mu.Lock()
	change, sized := t.unshared, t.size.Bytes > 0
	t.mu.Unlock()
	if change == (counter{}) || t.config.ReadOnly || t.ledger.counters == nil {
		return nil
	}
	if sized {
		if err := t.ledger.add(ctx, change); err != nil {
			return err
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.shared, t.unshared = t.shared.plus(change.net()), t.unshared.minus(change)
	return nil
}
