// Command fusenfs gives rootless Kubernetes clusters NFS volumes.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	// The first signal asks for an orderly end; a second one ends the process at once.
	context.AfterFunc(ctx, stop)
	ctx = untilHangUp(ctx)
	if isMountHelper(os.Args[0]) {
		os.Exit(runMountHelper(ctx, os.Args[1:]))
	}
	if err := root.ExecuteContext(ctx); err != nil {
		report(err)
		os.Exit(1)
	}
}

// untilHangUp also ends ctx at SIGHUP, which by default would kill a mount with its buffered data and log nothing. That
// signal stays caught, since a terminal that closes can send it twice. Under nohup it stays ignored.
func untilHangUp(ctx context.Context) context.Context {
	if !signal.Ignored(syscall.SIGHUP) {
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP)
	}
	return ctx
}

func report(err error) {
	if !errors.Is(err, errReported) {
		fmt.Fprintln(logOutput, "fusenfs:", err)
	}
}
