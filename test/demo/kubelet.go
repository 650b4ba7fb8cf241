package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"fusenfs.io/csi/fusenfs/options"
)

const oldOwner, newOwner = 1234, 5678

// kubelet makes the CSI calls that a kubelet and a provisioner would.
type kubelet struct {
	ctx        context.Context
	dir        string
	capability *csi.VolumeCapability
	volume     *csi.Volume
}

func runInside(interrupted context.Context) error {
	source, err := options.ParseSource(*export)
	if err != nil {
		return fmt.Errorf("NFS: %w", err)
	}
	// Calls are not interrupted, or a volume might stay on the server.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(interrupted), 3*time.Minute)
	defer cancel()
	k := &kubelet{ctx: ctx, capability: &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{MountFlags: []string{*mountOptions}}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
	}}
	if k.dir, err = os.Getwd(); err != nil {
		return err
	}
	idMap, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return err
	}
	step("namespace", "entered a user namespace whose root is the host's uid %s", strings.Fields(string(idMap))[1])

	return k.withPlugin([]string{"controller"}, func(conn *grpc.ClientConn) error {
		controller := csi.NewControllerClient(conn)
		name := "demo-" + strings.ToLower(rand.Text()[:8])
		created, err := controller.CreateVolume(ctx, &csi.CreateVolumeRequest{
			Name: name, VolumeCapabilities: []*csi.VolumeCapability{k.capability},
			Parameters: map[string]string{"server": source.Server, "share": source.Path},
		})
		if err != nil {
			return explain("CreateVolume", err)
		}
		k.volume = created.GetVolume()
		step("provision", "fusenfs controller created the volume %s on %s", name, source)
		failure := k.showChown()
		if _, err = controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: k.volume.GetVolumeId()}); err == nil {
			step("clean up", "deleted the volume")
		}
		return errors.Join(failure, explain("DeleteVolume", err))
	})
}

func (k *kubelet) showChown() error {
	err := k.withVolume(func(file string) error {
		step("publish", "fusenfs node mounted it through FUSE")
		if err := errors.Join(os.WriteFile(file, []byte("hello\n"), 0o644), os.Chown(file, oldOwner, oldOwner)); err != nil {
			return err
		}
		if err := showOwner("create", file, oldOwner); err != nil {
			return err
		}
		if err := os.Chown(file, newOwner, newOwner); err != nil {
			return err
		}
		return showOwner("chown", file, newOwner)
	})
	if err != nil {
		return err
	}
	return k.withVolume(func(file string) error {
		step("remount", "unmounted it, and mounted it again with a new fusenfs node")
		return showOwner("stat", file, newOwner)
	})
}

func showOwner(topic, file string, want uint32) error {
	var stat syscall.Stat_t
	if err := syscall.Stat(file, &stat); err != nil {
		return fmt.Errorf("stat %s: %w", file, err)
	}
	step(topic, "%s belongs to %d:%d", filepath.Base(file), stat.Uid, stat.Gid)
	if stat.Uid != want || stat.Gid != want {
		return fmt.Errorf("it should belong to %d:%d", want, want)
	}
	return nil
}

// withVolume publishes the volume with a node plugin of its own, so that nothing is cached.
func (k *kubelet) withVolume(use func(file string) error) error {
	id, staging, target := k.volume.GetVolumeId(), filepath.Join(k.dir, "staging"), filepath.Join(k.dir, "pod")
	return k.withPlugin([]string{"node", "--node-id", "demo"}, func(conn *grpc.ClientConn) error {
		node := csi.NewNodeClient(conn)
		if _, err := node.NodeStageVolume(k.ctx, &csi.NodeStageVolumeRequest{
			VolumeId: id, StagingTargetPath: staging, VolumeCapability: k.capability, VolumeContext: k.volume.GetVolumeContext(),
		}); err != nil {
			return explain("NodeStageVolume", err)
		}
		_, err := node.NodePublishVolume(k.ctx, &csi.NodePublishVolumeRequest{
			VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: k.capability, VolumeContext: k.volume.GetVolumeContext(),
		})
		if err = explain("NodePublishVolume", err); err == nil {
			err = use(filepath.Join(target, "hello.txt"))
		}
		_, unpublish := node.NodeUnpublishVolume(k.ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		_, unstage := node.NodeUnstageVolume(k.ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging})
		return errors.Join(err, explain("NodeUnpublishVolume", unpublish), explain("NodeUnstageVolume", unstage))
	})
}

func (k *kubelet) withPlugin(args []string, use func(*grpc.ClientConn) error) error {
	endpoint := "unix://" + filepath.Join(k.dir, args[0]+".sock")
	plugin, _, err := startDaemon(k.ctx, exec.Command("./fusenfs", append(args, "--endpoint", endpoint)...))
	if err != nil {
		return err
	}
	defer plugin.stop()
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(conn)
}

func explain(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s", call, status.Convert(err).Message())
}
