package export

import (
	"log/slog"
	"os"
	"strings"
	"testing"
)

func TestHandleVersion1(t *testing.T) {
	const literal = "FNS\x01\x00\x00\x00\x00\x00\x00\x12\x34\xba\x78\x16\xbf\x8f\x01\xcf\xea"
	want := identity{inode: 0x1234, generation: generationOfHandle([]byte("abc"))}
	if got, err := parseHandle(literal); got != want || err != nil || want.handle() != literal {
		t.Errorf("parsed %x (%v), and %x is written as %q", got, err, want, want.handle())
	}
}

func TestStateVersion1(t *testing.T) {
	x := newFixture(t)
	const client = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
	x.restart(func() {
		x.check(os.WriteFile(x.path(StateName, "format"), []byte(`{"version":1,"generation":"birth-time"}`+"\n"), 0o600))
		x.check(os.WriteFile(x.path(StateName, "clients", client), nil, 0o600))
		x.check(os.WriteFile(x.path(StateName, "leases", "90"), nil, 0o600))
		record := "\x00\x00\x00\x00\x00\x00\x00\x02" + "\x00\x00\x00\x00\x00\x00\x00\x09" + "\x04name"
		x.check(os.WriteFile(x.path(StateName, "places", "1a"), append(make([]byte, 4096+2*272), record...), 0o600))
	})
	if got, err := x.places.get(26*3840 + 17); got != (record{place{2, "name"}, 9}) || err != nil {
		t.Errorf("the record is %+v (%v)", got, err)
	}
	if names, err := x.Roster().Names(); len(names) != 1 || names[0] != RosterName("abc") || err != nil {
		t.Errorf("the roster is %q (%v)", names, err)
	}
	if names, err := x.Leases().Names(); len(names) != 1 || names[0] != "90" || err != nil {
		t.Errorf("the leases are %q (%v)", names, err)
	}
	if x.state.Generation != fromBirthTime || fromKernelHandle != "kernel-handle" {
		t.Errorf("the generation comes from %q", x.state.Generation)
	}
}

func TestALaterVersionIsRefusedAndLeftAlone(t *testing.T) {
	x := newFixture(t)
	const later = `{"version":2}`
	x.restart(func() {
		x.check(os.WriteFile(x.path(StateName, "format"), []byte(later), 0o600))
		if _, err := Open(x.dir, 0, slog.Default()); err == nil || !strings.Contains(err.Error(), "it has version 2") {
			t.Errorf("got %v", err)
		}
		if data, _ := os.ReadFile(x.path(StateName, "format")); string(data) != later {
			t.Errorf("the file became %q", data)
		}
		x.check(os.Remove(x.path(StateName, "format")))
	})
}
