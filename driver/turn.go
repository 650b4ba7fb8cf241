package driver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// AwaitTurn lets a pod of the node plugin start beside the pod that it replaces, which goes on
// serving until then. It waits until nothing listens on the sockets of that pod, and then makes
// link, in a directory of this pod's own, lead to the endpoint.
//
// The registrar reaches the plugin through that link, and so waits too. Otherwise it would register
// at once, and the old registrar would remove the new one's socket as it exits.
func AwaitTurn(ctx context.Context, link, endpoint string, sockets []string, log *slog.Logger) error {
	if _, err := os.Lstat(link); err == nil {
		return nil // only the container has restarted, and the registrar that listens is this pod's
	}
	target, err := socketOf(endpoint)
	if err != nil {
		return err
	}
	for _, socket := range sockets {
		for logged := false; listened(ctx, socket); logged = true {
			if !logged {
				log.Info("waiting for the previous pod to stop", "socket", socket)
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := os.Symlink(target, link); err != nil {
		return fmt.Errorf("make the registrar's link: %w", err)
	}
	return nil
}

func listened(ctx context.Context, socket string) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, unix.EAGAIN) // its queue is full
}
