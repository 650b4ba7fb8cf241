package stall

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// expectation lets some time pass, and checks all that was logged in it.
type expectation func(after time.Duration, want ...string)

func withMonitor(t *testing.T, test func(*Monitor, expectation)) {
	synctest.Test(t, func(t *testing.T) {
		log := make(lines, 16)
		onlyAttrs := func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey || a.Key == slog.LevelKey || a.Key == slog.MessageKey {
				return slog.Attr{}
			}
			return a
		}
		m := NewMonitor(slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{ReplaceAttr: onlyAttrs})), "waiting")
		test(m, func(after time.Duration, want ...string) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			var got []string
			for len(log) > 0 {
				got = append(got, <-log)
			}
			if strings.Join(got, "\n") != strings.Join(want, "\n") {
				t.Errorf("logged %q, want %q", got, want)
			}
		})
	})
}

type lines chan string

func (l lines) Write(line []byte) (int, error) {
	l <- strings.TrimSpace(string(line))
	return len(line), nil
}

func TestCallsThatWaitAlikeShareALine(t *testing.T) {
	withMonitor(t, func(m *Monitor, expect expectation) {
		calls := []*Call{m.Begin("READ", "disk"), m.Begin("READ", "disk"), m.Begin("READ", "disk"), m.Begin("READ", "disk")}
		expect(24 * time.Second)
		calls[1].End()
		expect(6*time.Second, "call=READ for=disk count=3 atLeast=25s")
		calls[3].End()
		expect(299 * time.Second)
		expect(time.Second, "call=READ for=disk count=2 atLeast=5m25s")
		calls[0].End()
		calls[2].End()
		expect(time.Minute)

		// The timer has stopped by now, and a new wait is news.
		defer m.Begin("READ", "disk").End()
		expect(30*time.Second, "call=READ for=disk count=1 atLeast=25s")
	})
}

func TestShortStepsAddUp(t *testing.T) {
	withMonitor(t, func(m *Monitor, expect expectation) {
		ctx, call := m.Watch(t.Context(), "OPEN", "slot")
		for range 2 {
			stepCtx, step := m.Watch(ctx, "step", "reply")
			expect(12 * time.Second)
			Retrying(stepCtx, "grace")
			step.End()
		}
		expect(6*time.Second, "call=OPEN for=reply count=1 atLeast=25s retried=grace")
		call.End()

		// Work that outlives its call's context is followed by itself.
		_, later := m.Watch(ctx, "", "turn")
		defer later.End()
		expect(30*time.Second, "for=turn count=1 atLeast=25s")
	})
}
