package fs

import (
	"errors"
	"syscall"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/test/model"
)

func TestOpenIsNotRefusedByAFileThatHasLostOneOfItsNames(t *testing.T) {
	simulate(t, func(t *testing.T) {
		_, a, b := twoMachines(t, nfstest.Config{})
		check(t, errors.Join(a.writeFile("file", "private"), a.chmod("file", 0o600), a.link("file", "other")))
		check(t, errors.Join(b.unlink("file"), b.writeFile("file", "public")))
		user, done := a.as(model.Users[1])
		defer done()
		user.expect("file", "public")
		if _, err := user.readFile("other"); !errors.Is(err, syscall.EACCES) {
			t.Errorf("an open by the remaining name returned %v", err)
		}
	})
}
