package sanity

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fusenfs.io/csi/test/lab"
)

// node is a node plugin in a user namespace of its own, with the part of a kubelet that calls it.
type node struct {
	*plugin
	csi.NodeClient
	ns      *lab.Namespace
	dir     string
	pods    int
	secrets pairs
}

func startNode(t *testing.T, flags ...string) *node {
	t.Helper()
	return startNodeIn(t, lab.NewNamespace(t), flags...)
}

func startNodeIn(t *testing.T, ns *lab.Namespace, flags ...string) *node {
	t.Helper()
	p := startPlugin(t, ns.User, append([]string{"node", "--node-id", fmt.Sprint("node-", ns.Pid())}, flags...)...)
	return &node{plugin: p, NodeClient: csi.NewNodeClient(p.conn), ns: ns, dir: lab.TempDir(t)}
}

// pod is one use of a volume. Its User is the namespace's root, in the published directory.
type pod struct {
	lab.User
	node    *node
	request *csi.NodePublishVolumeRequest
}

// newPod prepares the calls for a pod, and makes none yet.
func (n *node) newPod(v *csi.Volume, mountFlags ...string) *pod {
	n.pods++
	target := filepath.Join(n.dir, fmt.Sprint("pod ", n.pods))
	return &pod{User: n.ns.In(target), node: n, request: &csi.NodePublishVolumeRequest{
		VolumeId:          v.GetVolumeId(),
		VolumeContext:     v.GetVolumeContext(),
		VolumeCapability:  capability(mountFlags...),
		StagingTargetPath: filepath.Join(n.dir, fmt.Sprintf("%.8x", sha256.Sum256([]byte(v.GetVolumeId())))),
		TargetPath:        target,
		Secrets:           n.secrets,
	}}
}

func (n *node) run(v *csi.Volume, mountFlags ...string) *pod {
	n.t.Helper()
	return n.newPod(v, mountFlags...).start()
}

func (p *pod) withGroup(gid string) *pod {
	p.request.GetVolumeCapability().GetMount().VolumeMountGroup = gid
	return p
}

func (p *pod) start() *pod {
	p.node.t.Helper()
	lab.Check(p.node.t, p.stage())
	lab.Check(p.node.t, p.publish())
	return p
}

// stop ends the volume's last pod on the node.
func (p *pod) stop() {
	p.node.t.Helper()
	lab.Check(p.node.t, p.unpublish())
	lab.Check(p.node.t, p.unstage())
	for _, dir := range []string{p.request.GetTargetPath(), p.request.GetStagingTargetPath()} {
		if p.node.ns.Mounted(dir) {
			p.node.t.Errorf("%s is still mounted", dir)
		}
	}
}

func (p *pod) stage() error {
	r := p.request
	_, err := p.node.NodeStageVolume(callContext(p.node.t), &csi.NodeStageVolumeRequest{
		VolumeId: r.GetVolumeId(), VolumeContext: r.GetVolumeContext(), VolumeCapability: r.GetVolumeCapability(),
		StagingTargetPath: r.GetStagingTargetPath(), Secrets: r.GetSecrets(),
	})
	return err
}

func (p *pod) publish() error {
	_, err := p.node.NodePublishVolume(callContext(p.node.t), p.request)
	return err
}

func (p *pod) unpublish() error {
	_, err := p.node.NodeUnpublishVolume(callContext(p.node.t),
		&csi.NodeUnpublishVolumeRequest{VolumeId: p.request.GetVolumeId(), TargetPath: p.request.GetTargetPath()})
	return err
}

func (p *pod) unstage() error {
	_, err := p.node.NodeUnstageVolume(callContext(p.node.t),
		&csi.NodeUnstageVolumeRequest{VolumeId: p.request.GetVolumeId(), StagingTargetPath: p.request.GetStagingTargetPath()})
	return err
}

func (p *pod) stats() *csi.NodeGetVolumeStatsResponse {
	p.node.t.Helper()
	reply, err := p.node.NodeGetVolumeStats(callContext(p.node.t),
		&csi.NodeGetVolumeStatsRequest{VolumeId: p.request.GetVolumeId(), VolumePath: p.request.GetTargetPath()})
	lab.Check(p.node.t, err)
	return reply
}

// trouble returns the reason that NodeGetVolumeHealth gives, or nothing.
func (p *pod) trouble() string {
	p.node.t.Helper()
	reply, err := p.node.NodeGetVolumeHealth(callContext(p.node.t),
		&csi.NodeGetVolumeHealthRequest{VolumeId: p.request.GetVolumeId(), VolumePublishPath: p.request.GetTargetPath()})
	lab.Check(p.node.t, err)
	for _, entry := range reply.GetVolumeHealth().GetHealthStatuses() {
		return entry.GetReason()
	}
	return ""
}
