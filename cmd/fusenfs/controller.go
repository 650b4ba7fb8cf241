package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"fusenfs.io/csi/driver"
	"fusenfs.io/csi/driver/volume"
	"fusenfs.io/csi/fusenfs/options"
)

func init() {
	cmd := &cobra.Command{
		Use:   "controller --endpoint unix://PATH",
		Short: "Serve the CSI controller: create, copy, expand and delete volumes",
		Long: `Serve the CSI identity and controller services. The controller speaks NFS itself,
so it needs no mount and no privilege.`,
		Args: cobra.NoArgs,
	}
	listen := addEndpointFlag(cmd)
	listed := cmd.Flags().StringArray("snapshot-share", nil,
		"list the snapshots on `'SERVER:/PATH [OPTIONS]'` even before a call has used that share; may be repeated")
	retained := cmd.Flags().String("retain-claim", "", "in a pod, keep the volume of the claim `NAMESPACE/NAME` on the reclaim policy Retain")
	addMetricsFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var shares []volume.Share
		for _, text := range *listed {
			share, err := parseShare(text)
			if err != nil {
				return fmt.Errorf("--snapshot-share %q: %w", text, err)
			}
			shares = append(shares, share)
		}
		if *retained != "" {
			if err := startRetaining(cmd.Context(), *retained); err != nil {
				return fmt.Errorf("--retain-claim %q: %w", *retained, err)
			}
		}
		server, err := listen()
		if err != nil {
			return err
		}
		volumes := volume.NewManager(slog.Default(), shares...)
		defer volumes.Close()
		csi.RegisterControllerServer(server, driver.NewController(volumes))
		return server.Serve(cmd.Context())
	}
	root.AddCommand(cmd)
}

func startRetaining(ctx context.Context, claim string) error {
	namespace, name, _ := strings.Cut(claim, "/")
	if namespace == "" || name == "" {
		return errors.New("write NAMESPACE/NAME")
	}
	cluster, err := ownCluster(namespace)
	if err == nil {
		go cluster.Retain(ctx, name)
	}
	return err
}

// addEndpointFlag gives cmd the flag --endpoint. The result listens there.
func addEndpointFlag(cmd *cobra.Command) (listen func() (*driver.Server, error)) {
	endpoint := cmd.Flags().String("endpoint", "", "serve CSI on the socket `unix://PATH` (required)")
	cobra.CheckErr(cmd.MarkFlagRequired("endpoint"))
	return func() (*driver.Server, error) {
		return driver.Listen(cmd.Context(), *endpoint, version, slog.Default())
	}
}

// parseShare takes the first space after which only options follow as the end of the path.
func parseShare(text string) (share volume.Share, err error) {
	text, share.Options = strings.TrimSpace(text), options.Defaults()
	for at, c := range text {
		if c != ' ' {
			continue
		}
		mount, err := options.Parse(text[at:])
		if err == nil {
			text, share.Options = text[:at], mount
			break
		}
		if rest := text[at+1:]; strings.Contains(rest, "=") && !strings.Contains(rest, " ") {
			return share, err
		}
	}
	share.Source, err = options.ParseSource(text)
	return share, err
}
