package main

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"fusenfs.io/csi/fusenfs/doctor"
)

// The node plugin's init container runs one of these, as node.shareKubeletDir says.
func init() {
	root.AddCommand(&cobra.Command{
		Use:    "check-kubelet-dir DIR",
		Short:  "Fail if the kubelet's root directory is not DIR",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE:   func(_ *cobra.Command, args []string) error { return checkKubeletDir(args[0]) },
	}, &cobra.Command{
		Use:    "share-kubelet-dir DIR",
		Short:  "Check DIR, and make it a shared mount for pid 1",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			err := checkKubeletDir(args[0])
			if err == nil {
				shareKubeletDir(args[0])
			}
			return err
		},
	})
}

func checkKubeletDir(dir string) error {
	switch finding := doctor.CheckKubeletDir(dir); finding.Verdict {
	case doctor.Fault:
		return fmt.Errorf("%s: %s", finding.Detail, finding.Fix)
	case doctor.Skipped:
		slog.Warn("could not check kubeletDir; if the driver is not registered, set it to the kubelet's --root-dir", "dir", dir, "why", finding.Detail)
	default:
		slog.Info("the kubelet uses this directory", "dir", dir)
	}
	return nil
}

// shareKubeletDir only warns of a failure: pid 1 may be the host's init, out of a rootless
// node's reach, while the directory is shared already. If it is not, the runtime says so.
func shareKubeletDir(dir string) {
	switch changed, err := doctor.ShareKubeletDir(dir); {
	case err != nil:
		slog.Warn("left the kubelet directory as it is; if the plugin cannot start, make it a shared mount where the kubelet runs",
			"dir", dir, "error", err)
	case changed != "":
		slog.Info("made the kubelet directory shared", "dir", dir, "mount", changed)
	default:
		slog.Info("the kubelet directory is shared already", "dir", dir)
	}
}
