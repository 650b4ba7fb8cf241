package posix_test

import (
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestRepeatedListingShowsEveryChange(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		other := v.mountWith(longCache)
		other.Sh(t, "mkdir dir; touch dir/a")
		m := v.mountWith(longCache)
		for _, step := range []struct {
			on           *lab.Mount
			change, want string
		}{
			{other, "touch dir/b", "a b"},
			{other, "mv dir/a dir/c", "b c"},
			{m, "mkdir dir/d", "b c d/"},
			{other, "rm dir/b; mkdir dir/b", "b/ c d/"},
			{m, "rm dir/c", "b/ d/"},
			{other, "rmdir dir/*", ""},
		} {
			// The pause lets the directory's change attribute age, so that the last of these is a repeat.
			m.Sh(t, "ls dir; sleep 0.05; ls dir; ls dir")
			step.on.Sh(t, step.change)
			m.Expect(t, "ls -p dir", strings.ReplaceAll(step.want, " ", "\n"))
		}
	})
}
