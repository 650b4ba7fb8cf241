package owners_test

import (
	"strings"
	"testing"
)

// The server can make an empty file with no free block, but cannot store its owner.
func TestAFullShareLeavesNoFileToRoot(t *testing.T) {
	onShares(t, shareKinds, 16<<20, func(t *testing.T, s share) {
		m := s.mount(t, s.a, "volume")
		m.Sh(t, "mkdir -m 777 new; sync new")
		s.onDisk(t, `for size in 1M 4k; do dd if=/dev/zero of=filler$size bs=$size status=none || true; sync -f .; done; [ $(stat -fc %a .) = 0 ]`)

		made := m.As(1234, 4321).Sh(t, `umask 077; cd new
			for i in {100..249}; do
				if why=$({ : > $i; } 2>&1); then echo $i; else [[ $why == *"No space left"* ]]; fi
			done`)
		t.Logf("%d of 150 files were made", len(strings.Fields(made)))
		expectHers := func(names string) {
			t.Helper()
			other := s.mount(t, s.b, "volume")
			other.Expect(t, "ls new", names)
			other.Expect(t, `find new -type f \( ! -uid 1234 -o ! -gid 4321 -o ! -perm 600 \) | wc -l`, "0")
			other.Unmount()
		}
		expectHers(made)

		s.onDisk(t, "rm filler*; sync -f .")
		m.As(1234, 4321).Sh(t, "umask 077; : > new/roomy")
		m.Plugin.Kill()
		expectHers(strings.TrimSpace(made + "\nroomy"))
	})
}
