package driver

import (
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/fusenfs/nfs"
)

func attribute(key, value string) change {
	return func(p *csi.NodePublishVolumeRequest) { p.VolumeContext[key] = value }
}

func handle(id string) change { return func(p *csi.NodePublishVolumeRequest) { p.VolumeId = id } }

func TestWhichVolumesGetAnFSGroup(t *testing.T) {
	native, claim, migrated := flags("ownership=native"), handle("v1:nas#/#export"), handle("nas#export#dir##")
	for name, c := range map[string]struct {
		changes               []change
		made, applied, warned bool
	}{
		"emulated and static":       {applied: true},
		"emulated and turned off":   {changes: []change{attribute(" APPLYfsGroup ", " False ")}},
		"a read-only pod":           {changes: []change{readOnly, flags("applyFSGroup=true")}},
		"native and provisioned":    {changes: []change{native, claim}, made: true, applied: true},
		"native and turned off":     {changes: []change{claim, flags("ownership=native", "applyFSGroup=false")}, made: true},
		"native, an earlier subDir": {changes: []change{native, claim}, warned: true},
		"native and static":         {changes: []change{native}, warned: true},
		"migrated":                  {changes: []change{migrated}, warned: true},
		"migrated and turned on":    {changes: []change{migrated, attribute("applyFSGroup", "TRUE")}, applied: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.made = c.made
			r.publish(codes.OK, "a", "pod1", append(c.changes, fsGroup)...)
			if groups := r.mounts[0].groups; (groups != nil) != c.applied {
				t.Errorf("the groups %v were applied", groups)
			}
			if c.warned {
				r.expectEvents("pod1 FSGroupNotApplied")
			}
			r.expectEvents()
		})
	}
	for _, value := range []string{"", "maybe"} {
		newRig(t).publish(codes.InvalidArgument, "a", "pod1", attribute("applyFSGroup", value))
	}
}

func TestAFailedFSGroupLeavesNothing(t *testing.T) {
	r := newRig(t)
	r.groupErr = nfs.ErrAccess
	r.publish(codes.PermissionDenied, "a", "pod1", fsGroup)
	r.publish(codes.PermissionDenied, "b", "pod2", fsGroup, inline)
	r.expectNoDir("pod1")
	r.expectNoDir("pod2")
	r.unstage(codes.OK, "a")
	r.expectMounts()

	r.groupErr = nil
	r.publish(codes.OK, "a", "pod1", fsGroup)
	r.publish(codes.OK, "b", "pod2", fsGroup, inline)
	for _, m := range r.mounts[2:] {
		if !slices.Equal(m.groups, []uint32{2000}) {
			t.Errorf("the retry of %s applied the groups %v", m.spec.Volume, m.groups)
		}
	}
}

func TestAnotherFSGroupIsReportedAndNeverRepeated(t *testing.T) {
	other := func(p *csi.NodePublishVolumeRequest) { p.VolumeCapability.GetMount().VolumeMountGroup = "3000" }
	r := newRig(t)
	r.publish(codes.OK, "a", "pod0")
	r.publish(codes.OK, "a", "pod1", fsGroup)
	r.publish(codes.OK, "b", "pod2", fsGroup)
	r.expectEvents()
	for range 2 {
		r.publish(codes.OK, "a", "pod3", other)
		r.publish(codes.OK, "a", "pod1", fsGroup)
	}
	if message := r.expectEvents("pod1 FSGroupChanged", "pod3 FSGroupChanged"); !strings.Contains(message, "fsGroup 3000, in place of 2000") {
		t.Errorf("the events say %q", message)
	}
	r.restart()
	r.publish(codes.OK, "a", "pod1", fsGroup)
	if first, repaired := r.mounts[0].groups, r.mounts[2].groups; !slices.Equal(first, []uint32{2000, 3000}) || repaired != nil {
		t.Errorf("the groups %v were applied, and %v by the repair", first, repaired)
	}
}
