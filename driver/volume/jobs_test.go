package volume

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFailureReachesTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, full, runs := NewManager(slog.Default()), errors.New("full"), 0
		call := func(work task) error {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			_, err := m.jobs.run(ctx, work, func(ctx context.Context) (Marker, error) {
				runs++
				time.Sleep(time.Minute)
				return Marker{}, errors.Join(full, ctx.Err())
			})
			return err
		}
		copying := task{action: "copying to", writes: "copy", reads: "source"}
		for _, work := range []task{copying, copying, {action: "deleting", writes: "source"}, {action: "deleting", writes: "copy"}} {
			if err := call(work); !errors.Is(err, ErrBusy) || runs != 1 {
				t.Fatalf("%v gives %v after %d runs, want it to wait for the one copy", work, err, runs)
			}
		}
		time.Sleep(time.Minute)
		if err := call(copying); !errors.Is(err, full) || errors.Is(err, context.DeadlineExceeded) || runs != 1 {
			t.Fatalf("got %v after %d runs, want the first run's own failure", err, runs)
		}
		if err := call(copying); !errors.Is(err, ErrBusy) || runs != 2 {
			t.Fatalf("got %v after %d runs, want a second run", err, runs)
		}
		time.Sleep(time.Minute)
	})
}

func TestWorkOnNestedDirectoriesTakesTurns(t *testing.T) {
	for directory, waits := range map[string]bool{"nas:/a": true, "nas:/a/b/c": true, "nas:/a/bc": false, "nas:/a/b (its size)": false} {
		synctest.Test(t, func(t *testing.T) {
			m, start := NewManager(slog.Default()), time.Now()
			work := func(context.Context) (Marker, error) {
				time.Sleep(time.Minute)
				return Marker{}, nil
			}
			m.jobs.start(t.Context(), task{action: "deleting", writes: "nas:/a/b"}, work)
			_, err := m.jobs.run(t.Context(), task{action: "creating", writes: directory}, work)
			if waited := time.Since(start) > time.Minute; waited != waits || err != nil {
				t.Errorf("%s: waited is %t, %v", directory, waited, err)
			}
		})
	}
}
