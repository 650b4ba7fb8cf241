package tree

import (
	"os"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

func TestApplyGroupUnderRootSquash(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	// The mark can be kept in the first root only.
	for _, rootMode := range []string{"777", "755"} {
		t.Run(rootMode, func(t *testing.T) {
			dir := g.Path(lab.RootSquash, rootMode)
			lab.Check(t, os.Mkdir(dir, 0o755))
			lab.Run(t, "sh", "-ec", `cd "$0"; mkdir d; touch d/f by-root; ln -s f d/l; chown -hR 1001:1001 d; chown 1002 .
				chmod 4500 d/f; chmod 0 d; chmod 644 by-root; chmod $1 .`, dir, rootMode)
			c := labclient.Dial(t, g.Source(lab.RootSquash), "ownership=native")
			apply := func(gid uint32, want string) {
				t.Helper()
				lab.Check(t, ApplyGroup(t.Context(), c, c.Find(rootMode), gid))
				if got := lab.Run(t, "sh", "-c", `cd "$0"; echo $(stat -c '%u:%g %a,' d d/f d/l by-root)`, dir); got != want {
					t.Errorf("got %q, want %q", got, want)
				}
			}
			apply(3001, "1001:3001 2770, 1001:3001 760, 1001:3001 777, 0:0 644,")

			owner := auth.WithCred(t.Context(), auth.Cred{UID: 1001, GID: 3001})
			_, err := c.SetAttr(owner, nfs.File{Handle: c.Find(rootMode + "/d").Handle}, nfs.SetAttr{Mode: new(uint32(0o700))})
			lab.Check(t, err)
			apply(3001, "1001:3001 700, 1001:3001 760, 1001:3001 777, 0:0 644,")
			apply(3002, "1001:3002 2770, 1001:3002 760, 1001:3002 777, 0:0 644,")
		})
	}
}

func TestVersion1GroupMark(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.NoSquash), "")
	c.Mkdir(".fusenfs")
	c.Put(".fusenfs/owners.group", []byte(`{"version":1,"gid":3001}`+"\n"))
	if gid, err := MarkedGroup(t.Context(), c, c.Top.Handle); err != nil || *gid != 3001 {
		t.Errorf("got %v, %v", gid, err)
	}
}
