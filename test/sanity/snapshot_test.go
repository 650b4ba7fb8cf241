package sanity

import (
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"fusenfs.io/csi/test/lab"
)

func (c *controller) trySnapshot(name string, v *csi.Volume, class pairs) (*csi.Snapshot, error) {
	reply, err := c.CreateSnapshot(callContext(c.t),
		&csi.CreateSnapshotRequest{Name: name, SourceVolumeId: v.GetVolumeId(), Parameters: class, Secrets: c.secrets})
	return reply.GetSnapshot(), err
}

func (c *controller) snapshot(name string, v *csi.Volume, class pairs) *csi.Snapshot {
	c.t.Helper()
	snapshot, err := c.trySnapshot(name, v, class)
	lab.Check(c.t, err)
	if !snapshot.GetReadyToUse() {
		c.t.Fatalf("%v is not ready", snapshot)
	}
	return snapshot
}

// beginSnapshot makes a call that ends before its copy does. On a busy machine it may get no answer at all.
func (c *controller) beginSnapshot(r *csi.CreateSnapshotRequest) {
	c.t.Helper()
	reply, err := c.CreateSnapshot(hasty(c.t), r)
	if status.Code(err) != codes.DeadlineExceeded && (err != nil || reply.GetSnapshot().GetReadyToUse()) {
		c.t.Fatalf("got %v, %v; want a snapshot that is not ready", reply, err)
	}
}

func (c *controller) deleteSnapshot(snapshot *csi.Snapshot) {
	c.t.Helper()
	_, err := c.DeleteSnapshot(callContext(c.t), &csi.DeleteSnapshotRequest{SnapshotId: snapshot.GetSnapshotId(), Secrets: c.secrets})
	lab.Check(c.t, err)
}

func (c *controller) expectSnapshots(want ...*csi.Snapshot) {
	c.t.Helper()
	reply, err := c.ListSnapshots(callContext(c.t), &csi.ListSnapshotsRequest{Secrets: c.secrets})
	lab.Check(c.t, err)
	same := func(entry *csi.ListSnapshotsResponse_Entry, snapshot *csi.Snapshot) bool {
		return proto.Equal(entry.GetSnapshot(), snapshot)
	}
	if !slices.EqualFunc(reply.GetEntries(), want, same) {
		c.t.Errorf("the snapshots are %v, want %v", reply.GetEntries(), want)
	}
}

func restored(r *csi.CreateVolumeRequest, snapshot *csi.Snapshot) *csi.CreateVolumeRequest {
	r.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
		Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshot.GetSnapshotId()},
	}}
	return r
}

func cloned(r *csi.CreateVolumeRequest, v *csi.Volume) *csi.CreateVolumeRequest {
	r.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.GetVolumeId()},
	}}
	return r
}

const (
	makeTree = `
		mkdir -p db/wal; echo rows >db/table; ln db/table db/wal/link; ln -s db/table symlink; mkfifo fifo
		echo odd >$'odd\n\xff name'; echo end | dd of=sparse bs=1M seek=64 status=none
		chown -R 999:998 db; chown -h 12:34 symlink; chown 56:78 fifo .
		chmod 4750 db/table; chmod 2700 db; chmod 1770 .
		find . -exec touch -h -d '2001-02-03 04:05:06.789' {} +`
	// Ganesha ignores a symlink's times.
	describeTree = `
		find . -type d -printf '%p %U:%G %m %T@\n' -o -type l -printf '%p %U:%G %l\n' -o -printf '%p %y %U:%G %m %n %s %T@\n' | LC_ALL=C sort
		cksum db/table sparse; stat -c %i db/table db/wal/link | uniq | wc -l
		test "$(du -k sparse | cut -f1)" -lt 4096`
)

func TestCopiesKeepEverything(t *testing.T) {
	t.Parallel()
	g, b := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.StartBuiltin(t, lab.BuiltinConfig{})
	c, n := startController(t), startNode(t)
	v := c.create(claim("source", classOn(g.Endpoint, lab.AllSquash)))
	p := n.run(v)
	p.Sh(t, makeTree)
	want := p.Sh(t, describeTree)

	beside, away := c.snapshot("beside", v, nil), c.snapshot("away", v, classOn(b.Endpoint, "/"))
	clone := c.create(cloned(claim("clone", classOn(g.Endpoint, lab.RootSquash)), v))
	p.stop()
	c.delete(v)

	for name, copied := range map[string]*csi.Volume{
		"clone":   clone,
		"over v3": c.create(restored(claim("over-v3", classOn(g.Endpoint, lab.AllSquash), "vers=3"), beside)),
		"away":    c.create(restored(claim("away", classOn(b.Endpoint, "/")), away)),
	} {
		if got := n.run(copied).Sh(t, describeTree); got != want {
			t.Errorf("the copy %q has\n%s\nwant\n%s", name, got, want)
		}
	}

	p = n.run(c.create(claim("links", classOn(b.Endpoint, "/"))))
	p.Sh(t, "ln -s nowhere link; touch -h -d @1000 link")
	clone = c.create(cloned(claim("links-2", classOn(b.Endpoint, "/")), &csi.Volume{VolumeId: p.request.GetVolumeId()}))
	n.run(clone).Expect(t, "stat -c %Y link", "1000")

	small := restored(claim("small", classOn(b.Endpoint, "/")), away)
	small.CapacityRange.RequiredBytes = 1 << 20
	_, err := c.tryCreate(small)
	expectRefusal(t, err, codes.OutOfRange, "1073741824")
	_, err = c.tryCreate(restored(claim("mixed", with(classOn(b.Endpoint, "/"), pairs{"subDir": "away"})), away))
	expectRefusal(t, err, codes.FailedPrecondition, "would mix")

	c.expectSnapshots(beside, away)
	startController(t).expectSnapshots()
	startController(t, "--snapshot-share", g.Source(lab.AllSquash)+" vers=3, hard").expectSnapshots(beside)
}

func TestControllerKilledInMidCopy(t *testing.T) {
	t.Parallel()
	g, n := lab.StartGanesha(t, lab.GaneshaConfig{}), startNode(t)
	proxy := lab.StartProxy(t, g.Endpoint)
	c, class := startController(t, "--snapshot-share", proxy.Source(lab.AllSquash)), classOn(proxy.Endpoint, lab.AllSquash)
	v := c.create(claim("source", class))
	p := n.run(v)
	p.Sh(t, "for i in $(seq 300); do echo $i >$i; done; chown 7:8 *")
	p.stop()

	proxy.SetDelay(100 * time.Millisecond)
	request := &csi.CreateSnapshotRequest{Name: "snap", SourceVolumeId: v.GetVolumeId()}
	c.beginSnapshot(request)
	awaitPartial(t, g.Path(lab.AllSquash, ".fusenfs-building-*"), 300)
	proxy.SetDelay(time.Second)
	_, err := c.DeleteVolume(hasty(t), &csi.DeleteVolumeRequest{VolumeId: v.GetVolumeId()})
	expectUnfinished(t, err)
	c.killAndStart()
	proxy.SetDelay(0)
	c.expectSnapshots()

	// The repeated call also misses its deadline, and the copy is finished all the same.
	proxy.SetDelay(100 * time.Millisecond)
	c.beginSnapshot(request)
	proxy.SetDelay(0)
	c.AwaitLog("made a directory")
	snapshot := c.snapshot("snap", v, nil)

	copied := c.create(restored(claim("copy", class), snapshot))
	p = n.run(copied)
	p.Expect(t, "cat * | awk '{ sum += $1 } END { print NR, sum }'; stat -c %u:%g * | uniq", "300 45150\n7:8")
	p.stop()
	c.deleteSnapshot(snapshot)
	expectNames(t, g.Path(lab.AllSquash), "copy", "source")
}

func TestFullShareDuringASnapshot(t *testing.T) {
	t.Parallel()
	g, c := lab.StartGanesha(t, lab.GaneshaConfig{DiskSize: 64 << 20}), startController(t)
	v := c.create(claim("source", classOn(g.Endpoint, lab.AllSquash)))
	p := startNode(t).run(v)
	p.Sh(t, "head -c 32M /dev/urandom >big; echo small >small")

	_, err := c.trySnapshot("snap", v, nil)
	expectRefusal(t, err, codes.ResourceExhausted, "no space left")
	c.expectSnapshots()
	expectNames(t, g.Path(lab.AllSquash), "source")

	p.Sh(t, "truncate -s 1M big")
	c.expectSnapshots(c.snapshot("snap", v, nil))
}
