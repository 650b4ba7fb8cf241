package main

import (
	"context"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"fusenfs.io/csi/fusenfs"
)

func init() {
	var config fusenfs.HolderConfig
	var readyAddress string
	cmd := &cobra.Command{
		Use:   "hold --socket PATH",
		Short: "Keep mounts alive while the process that serves them restarts",
		Long: `The holder keeps the descriptors of each mount that 'fusenfs node' or 'fusenfs mount'
serves with --holder PATH, and gives them to that process's successor. It must run as
the same user, needs no privilege, and can itself restart while the other one runs.

After SIGTERM it stays for as long as a mount depends on it. A second signal ends it.`,
		Example: "  fusenfs hold --socket /run/fusenfs/holder.sock",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config.Log = slog.Default()
			if readyAddress != "" {
				config.Ready = func() { go acceptProbes(cmd.Context(), readyAddress) }
			}
			return fusenfs.Hold(cmd.Context(), config)
		},
	}
	cmd.Flags().StringVar(&config.Socket, "socket", "", "`path` of the Unix socket to listen on")
	cmd.Flags().BoolVar(&config.TakeOver, "take-over", false, "replace a running holder with no gap, and while there are mounts stop only for such a successor")
	cmd.Flags().StringVar(&readyAddress, "ready-address", "", "once holding, accept and close TCP connections on `HOST:PORT`, for a probe")
	cobra.CheckErr(cmd.MarkFlagRequired("socket"))
	root.AddCommand(cmd)
}

// acceptProbes only logs a failure, since the holder may by now have the last copy of a mount's descriptors.
func acceptProbes(ctx context.Context, address string) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	for err == nil {
		var probe net.Conn
		if probe, err = listener.Accept(); err == nil {
			_ = probe.Close()
		}
	}
	slog.Error("cannot answer probes on --ready-address", "error", err)
}
