package fusenfs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestOnlyOneMountPointOfOneNodeHasAName(t *testing.T) {
	nameOf := func(config HostConfig, point string) string {
		h, err := NewHost(config)
		lab.Check(t, err)
		return h.clientName(point)
	}
	dir, copied, long := t.TempDir(), filepath.Join(t.TempDir(), "copy"), strings.Repeat("n", 250)
	node := HostConfig{NodeName: "a", StateDir: dir}
	first := nameOf(node, "/b")
	if again := nameOf(node, "/b"); again != first {
		t.Errorf("the next process has the name %s, not %s", again, first)
	}
	lab.Check(t, os.CopyFS(copied, os.DirFS(dir)))
	notADirectory := filepath.Join(dir, "file")
	lab.Check(t, os.WriteFile(notADirectory, nil, 0o644))

	seen := map[string]string{first: "the first"}
	for what, name := range map[string]string{
		"another mount point":    nameOf(node, "/c"),
		"another cluster":        nameOf(HostConfig{NodeName: "a", StateDir: t.TempDir()}, "/b"),
		"a copy of the state":    nameOf(HostConfig{NodeName: "a", StateDir: copied}, "/b"),
		"another container":      nameOf(HostConfig{NodeName: "a", StateDir: dir, Container: "2"}, "/b"),
		"a long name":            nameOf(HostConfig{NodeName: long + "1", StateDir: dir}, "/b"),
		"another long name":      nameOf(HostConfig{NodeName: long + "2", StateDir: dir}, "/b"),
		"no state":               nameOf(HostConfig{NodeName: "a"}, "/b"),
		"unusable state":         nameOf(HostConfig{NodeName: "a", StateDir: notADirectory}, "/b"),
		"another unusable state": nameOf(HostConfig{NodeName: "a", StateDir: notADirectory}, "/b"),
	} {
		if other, taken := seen[name]; taken {
			t.Errorf("%s has the name of %s: %s", what, other, name)
		}
		seen[name] = what
	}
}

func TestClientNamesOfOneNode(t *testing.T) {
	nameOn := func(node string) string { return (&Host{config: HostConfig{NodeName: node}}).clientName("/point") }
	for name, want := range map[string]bool{nameOn("worker"): true, nameOn("worker") + "-2": true, nameOn("worker-2"): false} {
		if ClientNamesOf("worker").MatchString(name) != want {
			t.Errorf("that %s is of the node worker should be %v", name, want)
		}
	}
}
