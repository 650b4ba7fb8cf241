package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/connect"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership/list"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/tree"
)

func init() {
	cmd := &cobra.Command{
		Use:   "owners",
		Short: "Carry a volume's emulated owners through a backup or a move",
		Long: `Emulated owners are stored by file id, and a file-level copy on the server changes
every file id. These commands carry the owners across by path.

SERVER:/PATH is the volume's own directory. Pass its serverUID and serverGID with -o.
Stop the pods that use the volume before import or reset.`,
		Example: `  fusenfs owners export old.example:/export/pvc-1 > owners.txt
  fusenfs owners import new.example:/export/pvc-1 < owners.txt

  # After a restore with no export beforehand:
  fusenfs owners export --saved nas.example:/export/pvc-1 | fusenfs owners import nas.example:/export/pvc-1`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	export := volumeCommand("export", "Write every file's owner, group and mode to standard output", exportOwners)
	export.Flags().Bool("saved", false, "write the list that mounts last saved in the volume, which survives a restore")
	cmd.AddCommand(
		export,
		volumeCommand("import", "Set owners from a list on standard input, all or none", importOwners),
		volumeCommand("reset", "Forget all stored owners, so that files show the server's", resetOwners),
	)
	root.AddCommand(cmd)
}

func volumeCommand(name, short string, run func(*cobra.Command, tree.Volume) error) *cobra.Command {
	cmd := &cobra.Command{Use: name + " [-o OPTIONS] SERVER:/PATH", Short: short, Args: cobra.ExactArgs(1), DisableFlagsInUseLine: true}
	parseOptions := addOptionsFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		source, mount, err := parseOptions(args)
		switch {
		case err != nil:
			return err
		case mount.Ownership == options.Native:
			return errors.New("with ownership=native the owners are the server's own, and any copy that keeps owners carries them; this command is for ownership=emulated")
		case mount.ReadOnly && name != "export":
			return fmt.Errorf("owners %s writes to the volume; leave out the option ro", name)
		}
		client, top, err := connect.Dial(cmd.Context(), nfs.Config{
			Source: source, Options: mount, Cred: auth.Cred{UID: mount.ServerUID, GID: mount.ServerGID}, Log: slog.Default(),
		})
		if err != nil {
			return err
		}
		defer func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), 5*time.Second)
			defer cancel()
			_ = client.Shutdown(ctx)
		}()
		err = run(cmd, tree.Volume{Client: client, Root: top, Options: mount})
		if errors.Is(err, nfs.ErrAccess) {
			return fmt.Errorf("%w. That was as serverUID=%d, serverGID=%d: give the volume's with -o, and check that a copy kept the files' owner on the server",
				err, mount.ServerUID, mount.ServerGID)
		}
		return err
	}
	return cmd
}

func exportOwners(cmd *cobra.Command, v tree.Volume) error {
	if saved, _ := cmd.Flags().GetBool("saved"); saved {
		file, err := list.ExportSaved(cmd.Context(), v, cmd.OutOrStdout())
		if err == nil {
			cmd.PrintErrf("this list was last written at %s\n", file.Mtime.Std().UTC().Format(time.RFC3339))
		}
		return err
	}
	count, stop := showProgress(os.Stderr)
	found, err := list.Export(cmd.Context(), v, count)
	stop()
	if err != nil {
		return err
	}
	return found.Print(cmd.OutOrStdout())
}

func importOwners(cmd *cobra.Command, v tree.Volume) error {
	if term.IsTerminal(int(os.Stdin.Fd())) {
		return errors.New("the list is read from standard input: add < FILE")
	}
	wanted, err := list.Parse(cmd.InOrStdin())
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	count, stop := showProgress(os.Stderr)
	outcome, err := list.Import(cmd.Context(), v, wanted, count)
	stop()
	if err != nil {
		return err
	}
	const shown = 10
	for _, path := range outcome.Missing[:min(shown, len(outcome.Missing))] {
		cmd.PrintErrf("not in the volume, or of another type: %q\n", path)
	}
	cmd.PrintErrf("owners set: %d; listed but not found: %d; found but not listed: %d\n", outcome.Applied, len(outcome.Missing), outcome.Unlisted)
	return nil
}

func resetOwners(cmd *cobra.Command, v tree.Volume) error {
	if err := new(owners.Rebuild).Commit(cmd.Context(), v.Client, v.Root); err != nil {
		return err
	}
	cmd.PrintErrln("the stored owners are gone; files now show the server's")
	return nil
}

// showProgress keeps a count of files on the last line of out, if that is a terminal.
func showProgress(out *os.File) (count, stop func()) {
	if !term.IsTerminal(int(out.Fd())) {
		return func() {}, func() {}
	}
	var files atomic.Int64
	stopping := make(chan struct{})
	go func() {
		for tick := time.Tick(200 * time.Millisecond); ; {
			_, _ = fmt.Fprintf(out, "\r%d files", files.Load())
			select {
			case <-tick:
			case stopping <- struct{}{}:
				return
			}
		}
	}()
	return func() { files.Add(1) }, func() {
		<-stopping
		_, _ = fmt.Fprintf(out, "\r%d files\n", files.Load())
	}
}
