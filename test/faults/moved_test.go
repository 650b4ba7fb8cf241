package faults_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

func onEachVersion(t *testing.T, test func(t *testing.T, g *lab.Ganesha, options string)) {
	t.Parallel()
	for _, version := range []string{"3", "4.1"} {
		t.Run("ganesha-"+version, func(t *testing.T) {
			t.Parallel()
			test(t, lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), "vers="+version)
		})
	}
}

func TestNewFSID(t *testing.T) {
	onEachVersion(t, func(t *testing.T, g *lab.Ganesha, options string) {
		m := lab.NewNamespace(t).Mount(t, g.Source(lab.AllSquash), options)
		m.Sh(t, "mkdir -p a/b; echo kept >a/b/kept; chown 12:34 a/b/kept; echo first >swapped")
		old := m.Process(t).Open(t, "swapped", os.O_RDWR|unix.O_DIRECT)

		g.Kill()
		// The new file has the name of the old one and, on ext4, often its inode number too.
		lab.Run(t, "sh", "-ec", `rm "$0"; echo other >"$0"; chown 65534 "$0"`, g.Path(lab.AllSquash, "swapped"))
		g.ChangeFSID()

		m.Expect(t, "cat a/b/kept swapped; stat -c %u:%g a/b/kept; ls", "kept\nother\n12:34\na\nswapped")
		m.Expect(t, "echo new >a/b/new; chown 5 a/b/new; mv a/b/new a; stat -c %u a/new", "5")

		_, err := old.ReadAt(100, 0)
		lab.ExpectError(t, "reading the old descriptor", err, unix.ESTALE, unix.EIO)
		if err = old.WriteAt([]byte("stray"), 0); err == nil {
			err = old.Sync()
		}
		lab.ExpectError(t, "writing the old descriptor", err, unix.ESTALE, unix.EIO)
		m.Expect(t, "cat swapped", "other")
	})
}

func TestNewAddressBehindTheSameName(t *testing.T) {
	onEachVersion(t, func(t *testing.T, g *lab.Ganesha, options string) {
		name := lab.Endpoint{Host: "nfs-" + g.Host + ".test"}
		lab.SetHostName(t, name.Host, g.Host)
		f := newFile(t, lab.NewNamespace(t).Mount(t, name.Source(lab.AllSquash), options), "file", []byte("before"))

		g.Kill()
		g.ChangeAddress()
		g.Start()
		lab.SetHostName(t, name.Host, g.Host)

		lab.Check(t, finishes(t, func() error { return f.Write([]byte(" and after")) }))
		lab.Check(t, finishes(t, f.Sync))
		lab.ExpectData(t, "the file on the server", storedIn(t, g.Path(lab.AllSquash))("file"), []byte("before and after"))
	})
}
