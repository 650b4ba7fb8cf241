package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"fusenfs.io/csi/fusenfs/doctor"
)

func init() {
	root.AddCommand(&cobra.Command{
		Use:    "share-kubelet-dir DIR",
		Short:  "Make DIR a shared mount for pid 1, as the chart's init container does",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		Run: func(_ *cobra.Command, args []string) {
			// A failure must not stop the pod: pid 1 may be the host's init, out of a rootless
			// node's reach, while the directory is shared already. If it is not, the runtime says so.
			switch changed, err := doctor.ShareKubeletDir(args[0]); {
			case err != nil:
				slog.Warn("left the kubelet directory as it is; if the plugin cannot start, make it a shared mount where the kubelet runs",
					"dir", args[0], "error", err)
			case changed != "":
				slog.Info("made the kubelet directory shared", "dir", args[0], "mount", changed)
			default:
				slog.Info("the kubelet directory is shared already", "dir", args[0])
			}
		},
	})
}
