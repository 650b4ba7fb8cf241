package coherence

import (
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

func TestReckoningFollowsTheServersClockAndNotASlowAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := NewClock()
		for _, step := range []struct{ offset, answerTakes time.Duration }{
			{0, 0}, {0, time.Minute}, {-time.Hour, 0}, {-time.Hour, time.Minute}, {time.Hour, 0},
		} {
			sent, stamp := clock.Now(), time.Now().Add(step.offset)
			time.Sleep(step.answerTakes)
			clock.SawFresh(nfs.TimeOf(stamp), clock.Answered(sent))
			if behind := time.Now().Add(step.offset).Sub(time.Unix(0, clock.ServerTime())); behind < -time.Microsecond || behind > time.Second {
				t.Errorf("after %+v the reckoning is %v behind", step, behind)
			}
		}
	})
}
