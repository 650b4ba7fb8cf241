package driver

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/fusenfs/nfs"
)

func secret(keys ...string) change {
	return func(p *csi.NodePublishVolumeRequest) {
		p.VolumeContext["xprtsec"], p.Secrets = "mtls", map[string]string{}
		for _, key := range keys {
			p.Secrets[key] = "PEM"
		}
	}
}

func TestARepublishNeitherWaitsNorFails(t *testing.T) {
	r, whole := newRig(t), secret("tls.crt", "tls.key")
	r.publish(codes.OK, "a", "pod1", whole, fsGroup)
	m := r.mounts[0]
	m.outage, m.groupErr, m.renewals = nfs.ErrTimeout, nfs.ErrTimeout, 0
	unlock, _ := r.node.tryLock("a")
	defer unlock()

	for range 2 {
		r.publish(codes.OK, "a", "pod1", secret("tls.crt"), fsGroup)
		r.publish(codes.OK, "a", "pod1", secret(), fsGroup)
	}
	r.expectEvents("pod1 UnusableCertificates")
	for range 2 {
		r.publish(codes.OK, "a", "pod1", whole, fsGroup, flags("noexce"))
	}
	r.expectEvents("pod1 InvalidVolume")
	r.publish(codes.OK, "a", "pod1", whole, fsGroup)
	if m.renewals != 1 {
		t.Errorf("the mount was renewed %d times, want only with the whole Secret", m.renewals)
	}
	r.publish(codes.OK, "a", "pod1", secret("tls.key"), fsGroup)
	r.expectEvents("pod1 UnusableCertificates")
	r.expectMounts("a 0:1/ []", "pod1 0:1/ [bind]")
}
