package holder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

var quiet = slog.New(slog.DiscardHandler)

func startHolder(t *testing.T, path string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := Serve(ctx, Config{Socket: path, Log: quiet}); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-stopped }
	t.Cleanup(stop)
	lab.Eventually(t, "the holder listens", func() bool {
		conn, err := net.Dial(network, path)
		return err == nil && conn.Close() == nil
	})
	return stop
}

func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "holder") // t.TempDir can be too long for a socket
	lab.Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "socket")
}

func newClient(t *testing.T, path string) *Client {
	c, err := NewClient(path, quiet)
	lab.Check(t, err)
	t.Cleanup(c.Close)
	return c
}

func pipe(t *testing.T) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	lab.Check(t, err)
	t.Cleanup(func() { _, _ = reader.Close(), writer.Close() })
	lab.Check(t, reader.SetDeadline(time.Now().Add(time.Minute)))
	return reader, writer
}

func TestDescriptorOutlivesItsClientUntilDropped(t *testing.T) {
	path := socketPath(t)
	startHolder(t, path)
	reader, writer := pipe(t)
	const key = "/a dir/\xff\n"
	first := newClient(t, path)
	lab.Check(t, first.Put(key, int(writer.Fd())))
	first.Close()
	lab.Check(t, writer.Close())

	second := newClient(t, path)
	held, err := second.Get(key)
	if err != nil || len(held) != 1 {
		t.Fatalf("got %v, %v", held, err)
	}
	if done, err := second.Write(held[0], []byte("hello")); !done || err != nil {
		t.Errorf("write: %v, %v", done, err)
	}
	if done, err := second.Write(int(reader.Fd()), []byte("hello")); !done || !errors.Is(err, unix.EBADF) {
		t.Errorf("write to the reading end: %v, %v", done, err)
	}
	CloseAll(held)
	lab.Check(t, second.Drop(key))
	if got, err := io.ReadAll(reader); string(got) != "hello" || err != nil {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestEachNewHolderGetsEverything(t *testing.T) {
	path := socketPath(t)
	c := newClient(t, path)
	if keys, err := c.Keys(); len(keys) != 0 || err != nil {
		t.Errorf("an absent holder has %q, %v", keys, err)
	}
	_, writer := pipe(t)
	reopened, err := os.Open(fmt.Sprint("/proc/self/fd/", writer.Fd()))
	lab.Check(t, err)
	defer reopened.Close()
	lab.Check(t, Attend(int(reopened.Fd()))) // or no holder would stop
	for _, key := range []string{"a", "b", "dropped"} {
		if c.Put(key, int(writer.Fd())) == nil {
			t.Error("an absent holder took a descriptor")
		}
	}
	lab.Check(t, c.Drop("dropped"))
	for range 2 {
		stop := startHolder(t, path)
		lab.Eventually(t, "the holder has both keys", func() bool {
			keys, _ := c.Keys()
			return slices.Equal(keys, []string{"a", "b"})
		})
		stop()
	}
}

// TestVersion1 has the bytes that every later holder must understand and send.
func TestVersion1(t *testing.T) {
	path := socketPath(t)
	startHolder(t, path)
	_, writer := pipe(t)
	for _, step := range []struct {
		request  string
		sent     int
		replies  []string
		received int
	}{
		{"fnfh\x01P\x04\x00/mnt", 3, []string{"fnfh\x01d\x00\x00"}, 0},
		{"fnfh\x01L\x00\x00", 0, []string{"fnfh\x01k\x04\x00/mnt", "fnfh\x01d\x00\x00"}, 0},
		{"fnfh\x01G\x04\x00/mnt", 0, []string{"fnfh\x01d\x00\x00"}, 3},
		{"fnfh\x01W\x04\x00data", 1, []string{"fnfh\x01d\x04\x00\x00\x00\x00\x00"}, 0},
		{"fnfh\x01H\x00\x00", 0, []string{"fnfh\x01d\x00\x00"}, 0},
		{"fnfh\x02D\x04\x00/mnt", 0, []string{"fnfh\x01e\x55\x00the peer speaks version 2 of the holder's protocol, and this release speaks version 1"}, 0},
		{"fnfh\x01?\x00\x00", 1, []string{"fnfh\x01e\x13\x00unknown request '?'"}, 0},
		{"fnfh\x01W\x00\x00", 0, []string{"fnfh\x01e\x23\x00a write takes one descriptor, not 0"}, 0},
		{"fnfh\x01P\xff\xff", 0, []string{"fnfh\x01e\x32\x00a message of 65535 bytes is past the limit of 8192"}, 0},
		{"GET / HTTP/1.1", 0, []string{"fnfh\x01e\x2d\x00the peer does not speak the holder's protocol"}, 0},
		{"fnfh\x01P\x04\x00/mnt", 17, []string{"fnfh\x01e\x50\x00a message has over 16 descriptors, or its receiver is at its limit of open files"}, 0},
		{"fnfh\x01G\x04\x00/mnt", 0, []string{"fnfh\x01d\x00\x00"}, 3},
		{"fnfh\x01D\x04\x00/mnt", 0, []string{"fnfh\x01d\x00\x00"}, 0},
		{"fnfh\x01G\x04\x00/mnt", 0, []string{"fnfh\x01d\x00\x00"}, 0},
	} {
		conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: path})
		lab.Check(t, err)
		_, _, err = conn.WriteMsgUnix([]byte(step.request), unix.UnixRights(slices.Repeat([]int{int(writer.Fd())}, step.sent)...), nil)
		lab.Check(t, err)
		var received []int
		for _, want := range step.replies {
			data, control := make([]byte, len(want)), make([]byte, 200)
			n, controlSize, _, _, err := conn.ReadMsgUnix(data, control)
			if err != nil || string(data[:n]) != want {
				t.Fatalf("%q got %q, %v; want %q", step.request, data[:max(n, 0)], err, want)
			}
			if parts, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(parts) > 0 {
				received, _ = unix.ParseUnixRights(&parts[0])
			}
		}
		if len(received) != step.received {
			t.Errorf("%q got %d descriptors, want %d", step.request, len(received), step.received)
		}
		CloseAll(received)
		lab.Check(t, conn.Close())
	}
}

func TestSocketPathIsNotTakenFromOthers(t *testing.T) {
	live, file := socketPath(t), socketPath(t)
	startHolder(t, live)
	lab.Check(t, os.WriteFile(file, nil, 0o600))
	for path, want := range map[string]string{
		live:                            "another holder",
		file:                            "not a socket",
		live + strings.Repeat("x", 100): "107 bytes",
	} {
		if err := Serve(t.Context(), Config{Socket: path, Log: quiet}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
