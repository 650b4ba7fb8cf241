package owners

import (
	"errors"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

// walk audits some files, and saves the result unless one has lost its owner.
func (n node) walk(names ...string) (newcomer string, err error) {
	n.t.Helper()
	audit, err := n.table.Audit(n.t.Context())
	lab.Check(n.t, err)
	for _, name := range names {
		if _, err := audit.Owner(n.t.Context(), name, n.Find(name), time.Now()); err != nil {
			return "", err
		}
	}
	return audit.Newcomer(), audit.Save(n.t.Context())
}

func (n node) expectQuietWalk(names ...string) {
	n.t.Helper()
	if newcomer, err := n.walk(names...); newcomer != "" || err != nil {
		n.t.Errorf("the walk reported %q, %v", newcomer, err)
	}
}

// remove does as the filesystem does.
func (n node) remove(name string) {
	n.t.Helper()
	removed := n.table.Removing(n.t.Context(), n.Find(name))
	n.Delete(name)
	removed()
	lab.Check(n.t, n.table.Flush(n.t.Context()))
}

func (n node) rename(from, to string) {
	n.t.Helper()
	_, _, err := n.Rename(n.t.Context(), n.Top.Handle, from, n.Top.Handle, to)
	lab.Check(n.t, err)
}

func TestAuditFindsAFileThatWasPutBack(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a := openNode(t, g.Source(lab.AllSquash), "vers=3")
	a.create("file", ownership.Owner{UID: 5, GID: 5, Mode: 0o644})
	a.Put("foreign", nil)
	a.expectQuietWalk("file", "foreign")

	// It even has the id of a file that never had a record.
	a.replace("foreign")
	a.remove("file")
	a.rename("foreign", "file")
	_, err := a.walk("file")
	lab.ExpectError(t, "the walk", err, ErrOwnerLost)

	a.set(a.Find("file"), ownership.Change{UID: new(uint32(5))})
	a.expectQuietWalk("file")
}

func TestAuditReportsANewcomerOnce(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	a := openNode(t, g.Source(lab.AllSquash), "")
	a.create("plain", ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
	a.expectQuietWalk("plain")

	// It shows the same owner as before, so nothing is lost.
	a.remove("plain")
	a.Put("plain", nil)
	if newcomer, err := a.walk("plain"); newcomer != "plain" || err != nil {
		t.Errorf("the walk reported %q, %v", newcomer, err)
	}
	a.expectQuietWalk("plain")
}

func TestPodsRaiseNoAlarm(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	walker := openNode(t, g.Source(lab.AllSquash), "vers=4.1")
	for _, version := range []string{"vers=4.1", "vers=3"} {
		pod := openNode(t, g.Source(lab.AllSquash), version)
		name, foreign := "file "+version, "foreign "+version
		pod.create(name, ownership.Owner{UID: 5, GID: 5, Mode: 0o600})
		pod.Put(foreign, nil)
		_, err := pod.walk(name, foreign)
		lab.Check(t, err)

		// The walk meets a new file before its record lands, and then one that is removed at once.
		audit, err := walker.table.Audit(t.Context())
		lab.Check(t, err)
		pod.remove(name)
		made := pod.Put(name, nil)
		met := walker.Find(name)
		walker.expect(name, ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
		lab.Check(t, errors.Join(pod.table.Create(made, ownership.Owner{UID: 6, GID: 6, Mode: 0o600}), pod.table.Flush(t.Context())))
		if o, err := audit.Owner(t.Context(), name, met, time.Time{}); err != nil || o != (ownership.Owner{UID: 6, GID: 6, Mode: 0o600}) {
			t.Errorf("a late record gave %+v, %v", o, err)
		}
		pod.remove(name)
		if _, err := audit.Owner(t.Context(), name, met, time.Now()); err != nil || audit.Newcomer() != "" {
			t.Errorf("a removed file gave %q, %v", audit.Newcomer(), err)
		}

		pod.rename(foreign, name)
		walker.expectQuietWalk(name)
	}
}

func TestAuditRenewsMarks(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
	openNode(t, g.Source(lab.AllSquash), "vers=4.1").create("over v4", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	a := openNode(t, g.Source(lab.AllSquash), "vers=3")
	a.create("old fsid", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	g.ChangeFSID()
	a = node{labclient.Dial(t, g.Source(lab.AllSquash), "vers=3"), a.table, t}
	a.create("new fsid", ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
	names := []string{"over v4", "old fsid", "new fsid"}
	a.expectQuietWalk(names...)
	for _, name := range names {
		a.expect(name, ownership.Owner{UID: 4, GID: 4, Mode: 0o600})
		a.replace(name)
		a.expect(name, ownership.Owner{UID: 0, GID: 0, Mode: 0o644})
	}
}

func TestALateRenewalHarmsNoLaterFile(t *testing.T) {
	const era = 0x123456
	file := nfs.Entry{Handle: "earlier", Attr: nfs.Attr{Type: nfs.Regular}}
	earlier := newRecord(file, ownership.Owner{}, 0, era)
	file.Handle = "later"
	later := newRecord(file, ownership.Owner{}, 0, era)
	earlier.nonce, later.nonce = 1, 2
	stored := later.encode()
	copy(stored[eraAt:uidAt], earlier.encode()[eraAt:])
	if got := decodeRecord(stored).mark; got.era == era {
		t.Errorf("the mark %+v would be compared", got)
	}
}
