package main

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"fusenfs.io/csi/driver/builtin"
	"fusenfs.io/csi/driver/kube"
)

func init() {
	var storage builtin.Storage
	cmd := &cobra.Command{
		Use:   "set-up-server --namespace NAME",
		Short: "Make the built-in server's certificates and claim in a cluster, unless it has them",
		Long: `The chart runs this in a pod before each install and upgrade. It makes only what is
missing, and refuses flags that point away from the server's data.`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	namespace := flags.String("namespace", "", "the release's namespace, by `name` (required)")
	cobra.CheckErr(cmd.MarkFlagRequired("namespace"))
	certificates := flags.Bool("certificates", false, "make the Secrets fusenfs-server-tls and fusenfs-client-tls")
	size := flags.String("size", "", "see to the claim fusenfs-server, of this `quantity`")
	flags.StringVar(&storage.Class, "storage-class", "", "the chart's server.storageClassName")
	flags.StringVar(&storage.HostPath, "host-path", "", "the chart's server.hostPath")
	flags.StringVar(&storage.Node, "node", "", "the chart's server.node")
	flags.StringVar(&storage.Release, "release", "fusenfs", "the release's `name`")
	flags.StringVar(&storage.Image, "image", "", "this program's `image`, for a pod that makes the default directory")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cluster, err := ownCluster(*namespace)
		if err == nil && *size != "" {
			if storage.Size, err = resource.ParseQuantity(*size); err != nil {
				return fmt.Errorf("--size %q: write a quantity such as 100Gi", *size)
			}
			err = cluster.EnsureClaim(cmd.Context(), storage)
		}
		if err == nil && *certificates {
			err = cluster.EnsureCertificates(cmd.Context())
		}
		return err
	}
	root.AddCommand(cmd)
}

// ownCluster returns the cluster that this process is a pod of.
func ownCluster(namespace string) (builtin.Cluster, error) {
	client, err := kube.InCluster()
	return builtin.Cluster{Client: client, Namespace: namespace, Log: slog.Default()}, err
}
