package sanity

import (
	"context"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"fusenfs.io/csi/test/lab"
)

// hasty returns a deadline that work behind a delaying proxy cannot meet.
func hasty(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	t.Cleanup(cancel)
	return ctx
}

// expectUnfinished accepts the codes after which the sidecars keep trying.
func expectUnfinished(t *testing.T, err error) {
	t.Helper()
	if code := status.Code(err); code != codes.Aborted && code != codes.DeadlineExceeded {
		t.Fatalf("got %v, want a call that is still at work", err)
	}
}

// awaitPartial waits until the directory that matches pattern holds some of all names, and returns it.
func awaitPartial(t *testing.T, pattern string, all int) (dir string) {
	t.Helper()
	lab.Eventually(t, pattern+" to be under way", func() bool {
		matches, _ := filepath.Glob(pattern)
		if len(matches) != 1 {
			return false
		}
		dir = matches[0]
		count := len(namesIn(dir))
		return count > 2 && count < all
	})
	return dir
}

// forward relays TCP connections from one address to another until the test ends.
func forward(t *testing.T, from, to string) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", from)
	lab.Check(t, err)
	t.Cleanup(func() { lab.Check(t, listener.Close()) })
	relay := func(dst, src net.Conn) {
		_, _ = io.Copy(dst, src)
		_ = dst.Close()
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := new(net.Dialer).DialContext(t.Context(), "tcp", to)
			if err != nil {
				_ = client.Close()
				continue
			}
			go relay(client, server)
			go relay(server, client)
		}
	}()
}
