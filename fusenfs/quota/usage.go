package quota

import (
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
)

// amount is the total length of some files, and their number.
type amount struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
}

func (a amount) plus(b amount) amount  { return amount{a.Bytes + b.Bytes, a.Inodes + b.Inodes} }
func (a amount) minus(b amount) amount { return amount{a.Bytes - b.Bytes, a.Inodes - b.Inodes} }

func (a amount) within(low, high amount) amount {
	return amount{max(min(a.Bytes, high.Bytes), low.Bytes, 0), max(min(a.Inodes, high.Inodes), low.Inodes, 0)}
}

// counter is all that one mount has added and removed.
type counter struct {
	Added   amount `json:"added"`
	Removed amount `json:"removed"`
}

func (c counter) plus(d counter) counter {
	return counter{c.Added.plus(d.Added), c.Removed.plus(d.Removed)}
}

func (c counter) minus(d counter) counter {
	return counter{c.Added.minus(d.Added), c.Removed.minus(d.Removed)}
}

func (c counter) net() amount { return c.Added.minus(c.Removed) }

type counterFile struct {
	metadir.Version1
	counter
}

// counters holds every mount's, by the name of its file.
type counters map[string]counter

func (now counters) since(then counters) (change counter) {
	for name, c := range now {
		change = change.plus(c.minus(then[name]))
	}
	return change
}

// census is the result of the last walk.
type census struct {
	metadir.Version1
	Used     amount    `json:"used"`
	Counters counters  `json:"counters"` // as they stood when Used was right
	Time     time.Time `json:"time"`
	Seconds  float64   `json:"seconds"` // that the walk took
}

func (c census) estimate(now counters) amount { return c.Used.plus(now.since(c.Counters).net()) }

// reconcile joins a walk with the counters. A walk may or may not have seen each change made
// while it ran, so it gives a range; the running estimate stands as far as it lies in there.
func reconcile(estimate, walked amount, meanwhile counter) amount {
	return estimate.within(walked.minus(meanwhile.Removed), walked.plus(meanwhile.Added))
}

// age is how long ago t was. A time from a clock far ahead must not put work off for ever.
func age(t time.Time) time.Duration { return time.Since(t).Abs() }

// due says whether least has passed since the walk, and factor times what it took.
func (c census) due(least time.Duration, factor float64) bool {
	return age(c.Time) > least && age(c.Time).Seconds() > factor*c.Seconds
}
