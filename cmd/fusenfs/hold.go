package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"fusenfs.io/csi/fusenfs"
)

func init() {
	var socket string
	cmd := &cobra.Command{
		Use:   "hold --socket PATH",
		Short: "Keep mounts alive while the process that serves them restarts",
		Long: `The holder keeps the descriptors of each mount that 'fusenfs node' or 'fusenfs mount'
serves with --holder PATH, and gives them to that process's successor. It must run as
the same user, needs no privilege, and can itself restart while the other one runs.`,
		Example: "  fusenfs hold --socket /run/fusenfs/holder.sock",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return fusenfs.Hold(cmd.Context(), socket, slog.Default())
		},
	}
	cmd.Flags().StringVar(&socket, "socket", "", "`path` of the Unix socket to listen on")
	cobra.CheckErr(cmd.MarkFlagRequired("socket"))
	root.AddCommand(cmd)
}
