// Package owners_test checks ownership through real mounts, as pods see it.
package owners_test

import (
	"flag"
	"fmt"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) {
	// Many tests mostly wait, as for the lock of a mount that was killed. The command line can still override this.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	lab.Main(m)
}

// site is a server and two rootless nodes.
type site struct {
	*lab.Ganesha
	a, b *lab.Namespace
}

func newSite(t *testing.T) site {
	t.Helper()
	t.Parallel()
	return site{lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true}), lab.NewNamespace(t), lab.NewNamespace(t)}
}

// onServer runs a script as root in an export, behind the back of Ganesha's cache.
func (s site) onServer(t *testing.T, export, script string) string {
	t.Helper()
	return lab.Run(t, "bash", "-eo", "pipefail", "-c", `cd "$0"; `+script, s.Path(export))
}

// provision makes the directory "volume" on the all_squash export, as the controller would.
func (s site) provision(t *testing.T) (source string) {
	t.Helper()
	s.onServer(t, lab.AllSquash, "install -d -o 65534 -g 65534 volume")
	return s.Source(lab.AllSquash + "/volume")
}

// whileStopped is onServer for files that Ganesha may have cached.
func (s site) whileStopped(t *testing.T, export, script string) string {
	t.Helper()
	s.Kill()
	defer s.Start()
	return s.onServer(t, export, script)
}

func expect(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// owners is a script that prints the owner and mode of some files on one line.
func owners(files string) string { return fmt.Sprintf(`echo $(stat -c '%%u:%%g/%%a' %s)`, files) }

const listAll = `find . -printf '%U:%G %m %y %p\0' | sort -z | cat -v`

// awaitOutput allows for the attribute cache of another mount.
func awaitOutput(t *testing.T, m *lab.Mount, script, want string) {
	t.Helper()
	var got string
	defer func() { expect(t, script, got, want) }()
	lab.Eventually(t, "the other mount agrees", func() bool {
		got, _ = m.Try(script)
		return got == want
	})
}
