package fs

import "time"

// instant is a reading of the monotonic clock in eight bytes. Zero is "never".
type instant int64

var clockStart = time.Now().Add(-24 * time.Hour)

func now() instant                   { return instant(time.Since(clockStart)) }
func (i instant) age() time.Duration { return time.Duration(now() - i) }
func (i instant) time() time.Time    { return clockStart.Add(time.Duration(i)) }

// within reports whether i is less than d ago.
func (i instant) within(d time.Duration) bool { return i != 0 && i.age() < d }

// exchange is when a call to the server began and ended. Its answer was true at some time between.
type exchange struct{ askedAt, answeredAt instant }

func answeredNow(askedAt instant) exchange { return exchange{askedAt: askedAt, answeredAt: now()} }
