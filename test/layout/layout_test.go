// Package layout holds the source tree to its top level and to the direction of its imports.
package layout

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "fusenfs.io/csi/"

var tree = os.DirFS("../..")

func TestTopLevel(t *testing.T) {
	entries, err := fs.ReadDir(tree, ".")
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"charts", "cmd", "deploy", "docs", "driver", "fusenfs", "test"}
	var got []string
	for _, entry := range entries {
		// The Makefile writes to bin and dist.
		if name := entry.Name(); entry.IsDir() && name[0] != '.' && name != "bin" && name != "dist" {
			got = append(got, name)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("the top level holds %v, want %v", got, want)
	}
}

// within reports whether path is one of the packages, or lies below one.
func within(path string, packages ...string) bool {
	return slices.ContainsFunc(packages, func(p string) bool { return path == p || strings.HasPrefix(path, p+"/") })
}

// withoutIO is all that coherence may import: of nfs it needs the types.
var withoutIO = []string{
	"bytes", "cmp", "container/heap", "container/list", "errors", "fmt", "iter", "maps", "math", "math/bits",
	"slices", "sort", "strconv", "strings", "sync", "sync/atomic", "time",
	module + "fusenfs/nfs", module + "fusenfs/options",
}

// objection says why the product's package from may not import path, or is empty if it may.
func objection(from, path string) string {
	to, ours := strings.CutPrefix(path, module)
	switch {
	case within(from, "fusenfs/internal/coherence") && !slices.Contains(withoutIO, path):
		return "coherence is a state machine, and imports nothing that does I/O"
	case !ours:
	case within(to, "test", "fusenfs/nfs/nfstest"):
		return "only tests may import it"
	case within(from, "fusenfs/metrics", "fusenfs/options", "fusenfs/state"):
		return "metrics, options and state are leaves, which the lower layers import"
	case within(from, "fusenfs/rpc") && !within(to, "fusenfs/rpc", "fusenfs/metrics"):
		return "rpc may import only rpc and metrics"
	case within(from, "fusenfs/nfs") && !within(to, "fusenfs/nfs", "fusenfs/rpc", "fusenfs/metrics", "fusenfs/options", "fusenfs/state"):
		return "nfs may import only nfs, rpc, metrics, options and state"
	case within(from, "fusenfs") && !within(to, "fusenfs"), within(from, "driver") && within(to, "cmd"):
		return "imports run from cmd to driver to fusenfs"
	}
	return ""
}

// TestImports reads the files itself, so that no build tag hides one.
func TestImports(t *testing.T) {
	check := func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(tree, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			path, _ := strconv.Unquote(spec.Path.Value) // The parser has checked it.
			if why := objection(name, path); why != "" {
				t.Errorf("%s imports %s: %s", name, path, why)
			}
		}
		return nil
	}
	for _, top := range []string{"cmd", "driver", "fusenfs"} {
		if err := fs.WalkDir(tree, top, check); err != nil {
			t.Fatal(err)
		}
	}
}

func TestWrongImportsAreRefused(t *testing.T) {
	for _, wrong := range [][2]string{
		{"cmd/fusenfs", module + "test/lab"},
		{"driver", module + "cmd/fusenfs"},
		{"fusenfs", module + "driver/volume"},
		{"fusenfs/internal/fs", module + "fusenfs/nfs/nfstest"},
		{"fusenfs/internal/coherence", "os"},
		{"fusenfs/internal/coherence", module + "fusenfs/nfs/connect"},
		{"fusenfs/nfs/nfs4", module + "fusenfs"},
		{"fusenfs/rpc/auth", module + "fusenfs/options"},
		{"fusenfs/state", module + "fusenfs/tree"},
	} {
		if objection(wrong[0], wrong[1]) == "" {
			t.Errorf("%s may import %s", wrong[0], wrong[1])
		}
	}
}
