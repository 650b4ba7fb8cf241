package holder

import (
	"context"
	"os"
	"slices"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// takeOver returns once the holder is ready. stop waits until it has left.
func takeOver(t *testing.T, path string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- Serve(ctx, Config{Socket: path, TakeOver: true, Ready: func() { close(ready) }, Log: quiet})
	}()
	select {
	case <-ready:
	case err := <-ended:
		t.Fatal(err)
	}
	return func() { cancel(); lab.Check(t, <-ended) }
}

func expectKeys(t *testing.T, c *Client, want ...string) {
	t.Helper()
	if keys, err := c.Keys(); !slices.Equal(keys, want) || err != nil {
		t.Fatalf("the holder has %q, %v; want %q", keys, err, want)
	}
}

func TestSuccessorsLeaveNoMomentWithoutTheDescriptors(t *testing.T) {
	path := socketPath(t)
	stop := takeOver(t, path)
	_, writer := pipe(t)
	c := newClient(t, path)
	lab.Check(t, c.Put("key", int(writer.Fd())))
	c.Close() // so that only a holder can pass the key on

	asking, done := context.WithCancel(t.Context())
	asked := make(chan struct{})
	go func() {
		defer close(asked)
		for asking.Err() == nil {
			if keys, err := c.Keys(); len(keys) != 1 || err != nil {
				t.Errorf("between two holders there was %q, %v", keys, err)
				return
			}
		}
	}()
	for range 20 {
		stopNext := takeOver(t, path)
		stop()
		stop = stopNext
	}
	done()
	<-asked
	lab.Check(t, c.Drop("key"))
	stop()
}

// The first release's holder removes the path as it exits, whoever has it by then.
func TestRemovedPathHidesNothingAndComesBack(t *testing.T) {
	path := socketPath(t)
	stop := takeOver(t, path)
	_, writer := pipe(t)
	c := newClient(t, path)
	lab.Check(t, c.Put("key", int(writer.Fd())))
	lab.Check(t, os.Remove(path))
	expectKeys(t, c, "key")
	lab.Eventually(t, "the path is back", func() bool {
		_, err := os.Lstat(path)
		return err == nil
	})
	lab.Check(t, c.Drop("key"))
	stop()
}
