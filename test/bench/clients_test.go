//go:build bench

package bench

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	fusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	gonfs "github.com/willscott/go-nfs-client/nfs"
	gorpc "github.com/willscott/go-nfs-client/nfs/rpc"

	"fusenfs.io/csi/test/lab"
)

// client is one row of the results: a mount, or a library that can run data jobs.
type client struct {
	name    string
	covers  string // a pattern of the workloads that it runs
	mount   func(*testing.T) *mounted
	library func(*testing.T, dataJob) float64
}

type mounted struct {
	root             lab.User
	dir              string
	remount, unmount func()
}

func (m *mounted) data(t *testing.T, job dataJob) float64 {
	t.Helper()
	if job.Kind == "read" {
		m.remount()
	}
	defer m.root.Sh(t, `rm -f out`)
	job.warmMemory(t)
	return runOnMount.Run(t, m.root.As(user, user), job)
}

// share is a directory on a server that holds bigFile and belongs to one client.
type share struct {
	server      lab.Endpoint
	path, local string
}

func fusenfsClient(name, covers string, s share, options string) client {
	return client{name: name, covers: covers, mount: func(t *testing.T) *mounted {
		m := lab.NewNamespace(t).MountHeld(t, s.server.Source(s.path), options)
		return &mounted{root: m.User, dir: m.Dir, remount: m.Remount, unmount: m.Unmount}
	}}
}

// foreignMount adapts a mount that start makes.
func foreignMount(t *testing.T, ns *lab.Namespace, start func(dir string)) *mounted {
	t.Helper()
	dir := lab.TempDir(t)
	mount := func() {
		start(dir)
		lab.Eventually(t, "the mount", func() bool { return ns.Mounted(dir) })
	}
	unmount := func() { ns.Sh(t, `umount "$1"`, dir) }
	mount()
	return &mounted{root: ns.In(dir), dir: dir, unmount: unmount, remount: func() { unmount(); mount() }}
}

func otherClient(ns *lab.Namespace, s share, covers, command string) client {
	return client{name: otherName, covers: covers, mount: func(t *testing.T) *mounted {
		return foreignMount(t, ns, func(dir string) {
			lab.Start(t, "other mount", ns.Command("env", "SERVER="+s.server.Host, "EXPORT="+s.path, "DIR="+dir, "bash", "-c", command))
		})
	}}
}

var serveLocalDirectory = lab.NewFunc(func(paths [2]string) (lab.None, error) {
	root, err := fusefs.NewLoopbackRoot(paths[0])
	if err != nil {
		return lab.None{}, err
	}
	second := time.Second
	_, err = fusefs.Mount(paths[1], root, &fusefs.Options{AttrTimeout: &second, EntryTimeout: &second, MountOptions: fuse.MountOptions{
		AllowOther: true, DirectMountStrict: true, MaxWrite: mib, DisableXAttrs: true, Logger: log.New(io.Discard, "", 0),
		DisabledCapabilities: fuse.CAP_PASSTHROUGH, // which would take FUSE out of the measurement
	}})
	return lab.None{}, err
})

func fuseLimitClient(ns *lab.Namespace, s share) client {
	return client{name: fuseLimit, covers: "write|read|random", mount: func(t *testing.T) *mounted {
		return foreignMount(t, ns, func(dir string) {
			_, err := serveLocalDirectory.Call(ns.Process(t), [2]string{s.local, dir})
			lab.Check(t, err)
		})
	}}
}

func wireLimitClient(t *testing.T, newShare func() share) client {
	t.Helper()
	program := filepath.Join(lab.TempDir(t), "wirelimit")
	lab.Run(t, "gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, "testdata/wirelimit.c", "-lnfs")
	return client{name: wireLimit, library: func(t *testing.T, job dataJob) float64 {
		s, limit := newShare(), streamTime
		if job.Kind == "random" {
			limit = randomTime
		}
		out := lab.Run(t, program, "nfs://"+s.server.Host+s.path, job.Kind, "/"+job.file(),
			fmt.Sprint(bigMiB), fmt.Sprint(job.Jobs), fmt.Sprint(limit.Seconds()))
		rate, err := strconv.ParseFloat(strings.TrimSpace(out), 64)
		lab.Check(t, err)
		s.removeOutput(t)
		return rate
	}}
}

// removeOutput frees the space, though the server may hold the file open.
func (s share) removeOutput(t *testing.T) {
	t.Helper()
	if out := filepath.Join(s.local, "out"); os.Truncate(out, 0) == nil {
		lab.Check(t, os.Remove(out))
	}
}

func mountWithGoClient(host, path string) (*gonfs.Target, error) {
	mount, err := gonfs.DialMount(host, time.Second)
	if err != nil {
		return nil, err
	}
	return mount.Mount(path, gorpc.NewAuthUnix("bench", 0, 0).Auth())
}

var runOnGoClient = lab.NewFunc(func(in struct {
	Host, Path string
	Job        dataJob
},
) (float64, error) {
	target, err := mountWithGoClient(in.Host, in.Path)
	for errors.Is(err, syscall.EADDRINUSE) { // it picks its source ports at random
		target, err = mountWithGoClient(in.Host, in.Path)
	}
	if err != nil {
		return 0, err
	}
	return in.Job.run(func() (dataFile, error) { return target.OpenFile(in.Job.file(), 0o644) })
})

func goClient(ns *lab.Namespace, newShare func() share) client {
	return client{name: "go-nfs-client, no FUSE", library: func(t *testing.T, job dataJob) float64 {
		s := newShare()
		defer s.removeOutput(t)
		return runOnGoClient.Run(t, ns.As(user, user), struct {
			Host, Path string
			Job        dataJob
		}{s.server.Host, s.path, job})
	}}
}
