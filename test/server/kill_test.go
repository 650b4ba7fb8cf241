package server_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/lab"
)

func dial(t *testing.T, b *lab.Builtin) (nfs.Client, nfs.Entry) {
	t.Helper()
	client, root, err := connect.Dial(t.Context(), nfs.Config{
		Source: options.Source{Server: b.Host, Path: "/"}, Options: options.Defaults(), Log: slog.New(slog.DiscardHandler),
	})
	lab.Check(t, err)
	t.Cleanup(client.Detach)
	return client, root
}

func makeOne(ctx context.Context, client nfs.Client, dir nfs.Handle, name string, kind nfs.FileType) error {
	set := nfs.SetAttr{Mode: new(uint32(0o777))}
	if kind != nfs.Regular {
		_, err := client.Make(ctx, dir, name, nfs.Object{Type: kind, Set: set})
		return err
	}
	created, err := client.Create(ctx, dir, name, set)
	client.Close(created.File())
	return err
}

func TestCreatesSucceedThroughKills(t *testing.T) {
	t.Parallel()
	const kills, makers = 6, 24
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	client, root := dial(t, b)
	var (
		made     atomic.Int64
		stop     atomic.Bool
		all      sync.WaitGroup
		progress = make(chan struct{})
	)
	for maker := range makers {
		kind := []nfs.FileType{nfs.Regular, nfs.Directory, nfs.FIFO}[maker%3]
		all.Go(func() {
			for i := 0; !stop.Load(); i++ {
				if err := makeOne(t.Context(), client, root.Handle, fmt.Sprint(maker, ".", i), kind); err != nil {
					t.Errorf("making a file of type %d: %v", kind, err)
				}
				made.Add(1)
				select {
				case progress <- struct{}{}:
				default:
				}
			}
		})
	}
	for kill := range kills {
		for range 2*makers + kill {
			<-progress
		}
		b.Restart()
	}
	stop.Store(true)
	all.Wait()

	entries, err := os.ReadDir(b.Dir)
	lab.Check(t, err)
	if got := int64(len(entries)) - 1; got != made.Load() {
		t.Errorf("the export has %d files besides the server's state, want %d", got, made.Load())
	}
}
