package coherence

import (
	"math"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// Time is a reading of a Clock. No two are equal, so they order events. Zero is "never".
type Time int64

// LongAgo is older than every lifetime.
const LongAgo Time = 1

// firstReading leaves room for the longest lifetime after LongAgo.
const firstReading Time = 1 << 62

// RoundTrip is when a call was sent and answered. The answer was true at some time between.
type RoundTrip struct{ Sent, Received Time }

// Clock is a mount's monotonic clock, and what it can prove of the server's. The two are never
// compared, since a NAS may be minutes off. It is safe for concurrent use.
type Clock struct {
	start time.Time
	last  atomic.Int64
	// serverOffset plus elapsed(t) is a time that the server's clock had passed at t.
	serverOffset atomic.Int64
	sawFresh     atomic.Bool
}

// NewClock returns a clock that knows nothing of the server's.
func NewClock() *Clock {
	c := &Clock{start: time.Now()}
	c.serverOffset.Store(math.MinInt64 / 2)
	return c
}

// Now returns a Time later than all before.
func (c *Clock) Now() Time {
	for now := int64(firstReading) + int64(time.Since(c.start)); ; {
		last := c.last.Load()
		if now = max(now, last+1); c.last.CompareAndSwap(last, now) {
			return Time(now)
		}
	}
}

// Since returns how long ago t was.
func (c *Clock) Since(t Time) time.Duration { return time.Duration(c.Now() - t) }

// Within reports whether t is less than d ago.
func (c *Clock) Within(t Time, d time.Duration) bool { return t != 0 && c.Since(t) < d }

// Std converts to the standard library's time.
func (c *Clock) Std(t Time) time.Time { return c.start.Add(time.Duration(t - firstReading)) }

// elapsed runs slow by more than two clocks drift apart, so that it never gains on the server's.
func elapsed(t Time) int64 { return int64(t-firstReading) - int64(t-firstReading)/1024 }

// Saw takes in a ctime that the server had stamped by the given time. Until there is a fresh one, the latest
// must do, although it lies in the future if the server's clock has been set back since.
func (c *Clock) Saw(ctime nfs.Time, by Time) {
	if offset := ctime.Std().UnixNano() - elapsed(by); !c.sawFresh.Load() && offset > c.serverOffset.Load() {
		c.serverOffset.Store(offset)
	}
}

// SawFresh takes in a ctime that the server stamped during a round trip. An answer that an outage has held up
// is long out of date, so the reckoning goes back only as far as it must have been ahead.
func (c *Clock) SawFresh(ctime nfs.Time, trip RoundTrip) {
	stamp, offset := ctime.Std().UnixNano(), c.serverOffset.Load()
	least, most := stamp-elapsed(trip.Received), stamp-elapsed(trip.Sent)
	if !c.sawFresh.Swap(true) || offset > most+int64(coarsestTick) {
		offset = least
	}
	c.serverOffset.Store(max(least, min(offset, most)))
}

// Answered returns the round trip of a call that was sent then, and has just ended.
func (c *Clock) Answered(sent Time) RoundTrip { return RoundTrip{sent, c.Now()} }

// ServerTime returns a time that the server's clock has passed, in nanoseconds since 1970.
// It is negative until a stamp has been seen.
func (c *Clock) ServerTime() int64 { return c.serverOffset.Load() + elapsed(c.Now()) }

// age returns how old a ctime was at the least, by the server's clock, at the given time.
func (c *Clock) age(ctime nfs.Time, at Time) time.Duration {
	return time.Duration(c.serverOffset.Load() + elapsed(at) - ctime.Std().UnixNano())
}
