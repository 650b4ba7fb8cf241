package owners

import (
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/ownership"
)

func TestWhatIsPutBackKeepsItsOwner(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.make("db", nfs.Directory, ownership.Owner{UID: 999, GID: 998, Mode: 0o750})
		a.make("db/conf", nfs.Regular, hers)
		a.change("db/conf", ownership.Change{UID: new(uint32(5))})
		a.remove("db/conf")
		a.remove("db")
		// Their file ids, and so their records, go to other files.
		a.make("x", nfs.Directory, hers)
		a.make("y", nfs.Regular, hers)
		time.Sleep(time.Minute)

		b.fromOutside("db", nfs.Directory)
		b.fromOutside("db/conf", nfs.Regular)
		b.shows("db", 999, 998, 0o750)
		b.shows("db/conf", 5, 12, 0o600)
		b.rename("db", "again")
		a.shows("again/conf", 5, 12, 0o600)
	})
}

func TestNewFileFromOutsideTakesItsDirectorysOwnerOnce(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.make("db", nfs.Directory, ownership.Owner{UID: 999, GID: 998, Mode: 0o750})
		a.fromOutside("db/new", nfs.Regular)
		a.fromOutside("roots", nfs.Regular)
		a.shows("db/new", 999, 998, 0o755)
		a.shows("roots", 0, 0, 0o755)
		time.Sleep(time.Minute)

		a.change("db", ownership.Change{UID: new(uint32(7))})
		a.rename("roots", "db/moved")
		b.shows("db/new", 999, 998, 0o755)
		b.shows("db/moved", 0, 0, 0o755)
	})
}

func TestFullShareRefusesACreateOrKeepsItsOwner(t *testing.T) {
	eachServer(t, func(t *testing.T, server *nfstest.Server) {
		a, b := simulate(t, server, "a"), simulate(t, server, "b")
		a.make("first", nfs.Regular, hers)
		server.SetCapacity(0)
		var made, refused int
		for i := range 200 {
			name := string(rune('一' + i))
			if err := a.tryMake(name, nfs.Regular, hers); err == nil {
				made++
				b.shows(name, 1234, 12, 0o600)
			} else if _, err := b.client.Lookup(t.Context(), b.root.Handle, name); err == nil {
				t.Fatalf("a refused create left %s", name)
			} else {
				refused++
			}
		}
		if made == 0 || refused == 0 {
			t.Errorf("%d were made and %d refused", made, refused)
		}
		a.remove("first")
		server.SetCapacity(1 << 30)
		a.make("later", nfs.Regular, hers)
	})
}
