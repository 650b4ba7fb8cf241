package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"time"

	"github.com/spf13/cobra"

	"fusenfs.io/csi/fusenfs"
	"fusenfs.io/csi/fusenfs/options"
)

// predecessorPatience is how long a process that still serves the mount gets to hand it over.
const predecessorPatience = 10 * time.Second

// keytabInterval is how often the keytab's file is read again.
const keytabInterval = 2 * time.Second

func init() {
	cmd := &cobra.Command{
		Use:   "mount [-o OPTIONS] [--background] [--holder SOCKET] SERVER:/PATH DIR",
		Short: "Mount one export",
		Long: `Mount SERVER:/PATH on DIR and serve it until SIGTERM, SIGINT, SIGHUP or umount.
A dead mount that an earlier process left on DIR is replaced.

An ordinary user mounts through fusermount3, on a directory that she can write, and
sees her files as hers. Root, also of a user namespace, mounts directly
and can chown. Under the name mount.fusenfs, the program serves mount(8) and fstab.

With --holder, a signal leaves the mount in place, and the same command resumes it.
Programs that use the mount wait meanwhile.`,
		Example: `  fusenfs mount --background nas.example:/export ~/nas
  fusenfs mount -o vers=4.1 nas.example:/export /mnt
  fusenfs mount --holder /run/fusenfs/holder.sock nas.example:/export /mnt`,
		Args: cobra.ExactArgs(2),
	}
	parseOptions := addOptionsFlag(cmd)
	addMetricsFlag(cmd)
	topSocket, serveTop := addTopFlag(cmd)
	holder := cmd.Flags().String("holder", "", "`socket` of a 'fusenfs hold' that keeps the mount across restarts")
	stateDir := cmd.Flags().String("state-dir", "", "keep in `directory` what frees this mount's NFSv3 locks after a crash or a reboot")
	background := cmd.Flags().Bool("background", false, "return once the mount can be used, or has failed, and log to syslog from then on")
	logFile := cmd.Flags().String("log-file", "", "with --background, also append the later log to `file`")
	serveMetrics := cmd.PreRunE
	cmd.PreRunE = nil // only the process that serves the mount may listen
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		spec := fusenfs.Spec{Dir: args[1]}
		if spec.Source, spec.Options, err = parseOptions(args); err != nil {
			return err
		}
		if spec.Volume, err = filepath.Abs(spec.Dir); err != nil {
			return err
		}
		ctx, mounted := cmd.Context(), func() bool { return true }
		switch {
		case !*background && *logFile != "":
			return errors.New("--log-file needs --background; in the foreground, redirect standard error")
		case *background && !isBackgroundChild():
			return startInBackground(ctx, os.Args[1:])
		case *background:
			files, kerberos := &spec.Options.Certificates, &spec.Options.Certificates.Kerberos
			ctx, mounted, err = enterBackground(ctx, *logFile, &spec.Dir, holder, stateDir, topSocket,
				&files.CAFile, &files.CertFile, &files.KeyFile, &kerberos.KeytabFile, &kerberos.ConfigFile, &kerberos.CacheFile)
		}
		if err == nil {
			err = errors.Join(serveMetrics(cmd, args), serveTop())
		}
		if err != nil {
			return err
		}
		return runMount(ctx, *holder, *stateDir, spec, mounted)
	}
	root.AddCommand(cmd)
}

func runMount(ctx context.Context, holder, stateDir string, spec fusenfs.Spec, mounted func() bool) error {
	// Containers on one machine can have the same host name and DIR, but not the same mount namespace.
	hostName, err := os.Hostname()
	namespace, linkErr := os.Readlink("/proc/self/ns/mnt")
	if err := errors.Join(err, linkErr); err != nil {
		return err
	}
	host, err := fusenfs.NewHost(fusenfs.HostConfig{Holder: holder, NodeName: hostName, Container: namespace, StateDir: stateDir})
	if err != nil {
		return err
	}
	mount, resumed, err := resumeOrMount(ctx, host, spec)
	if err != nil {
		return err
	}
	if reported := mounted(); !reported && !resumed {
		return mount.Unmount(context.WithoutCancel(ctx)) // even with a holder, since the caller has seen a failure
	}
	go host.FreeDeadLocks(ctx)
	if spec.Options.Certificates.Kerberos.KeytabFile != "" {
		go followKeytab(ctx, mount, spec.Options)
	}
	select {
	case <-mount.Done():
		return mount.Err()
	case <-ctx.Done():
	}
	if holder != "" {
		return host.HandOver(context.WithoutCancel(ctx))
	}
	return mount.Unmount(context.WithoutCancel(ctx))
}

func resumeOrMount(ctx context.Context, host *fusenfs.Host, spec fusenfs.Spec) (_ *fusenfs.Mount, resumed bool, _ error) {
	waiting, cancel := context.WithTimeout(ctx, predecessorPatience)
	defer cancel()
	mount, err := host.ResumeOne(waiting, spec)
	switch {
	case err != nil:
		return nil, false, err
	case mount == nil:
		mount, err = host.Mount(ctx, spec)
		return mount, false, err
	case !sameOptions(mount.Spec().Options, spec.Options):
		slog.Warn("the resumed mount keeps its first options; unmount it to change them", "dir", spec.Dir)
	}
	return mount, true, nil
}

// sameOptions leaves out the keytab and the ticket cache, which a mount follows, and an ownership that it chose itself.
func sameOptions(a, b options.Mount) bool {
	if !b.OwnershipGiven {
		a.Ownership, a.OwnershipGiven = b.Ownership, false
	}
	a.Certificates.Kerberos.Keytab, a.Certificates.Kerberos.Cache = b.Certificates.Kerberos.Keytab, b.Certificates.Kerberos.Cache
	return reflect.DeepEqual(a, b)
}

// followKeytab gives the mount what its files hold, as the kubelet does with a Secret.
func followKeytab(ctx context.Context, mount *fusenfs.Mount, given options.Mount) {
	var failing bool
	for tick := time.Tick(keytabInterval); ; {
		err := given.LoadCertificates(nil)
		if volumes := mount.Volumes(); err == nil {
			err = volumes[0].Renew(given.Certificates)
		}
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("the mount keeps its earlier credentials, since the new ones cannot be used", "error", err)
		}
		failing = err != nil
		select {
		case <-tick:
		case <-mount.Done():
			return
		case <-ctx.Done():
			return
		}
	}
}
