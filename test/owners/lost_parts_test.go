package owners_test

import (
	"maps"
	"slices"
	"strings"
	"testing"
)

// These run in a volume's root.
const (
	loseTables = "rm .fusenfs/owners/0*; "
	loseNames  = "find .fusenfs/owners/names -type f -size +1 -delete; "
)

var (
	damagedTables = map[string]string{
		"no tables":    loseTables,
		"one table":    "rm $(ls .fusenfs/owners/0* | head -1); ",
		"empty tables": "truncate -s 0 .fusenfs/owners/0*; ",
		"cut tables":   "truncate -s 4096 .fusenfs/owners/0*; ",
		"no symlinks":  "find .fusenfs -type l -delete; ",
	}
	damagedNames = map[string]string{
		"no names":           loseNames,
		"no names directory": "rm -r .fusenfs/owners/names; ",
		"empty names":        "find .fusenfs/owners/names -type f ! -name complete -exec truncate -s 0 {} +; ",
		"cut names":          `find .fusenfs/owners/names -type f ! -name complete -printf '%s %p\n' | while read size file; do truncate -s $((size / 2)) $file; done; `,
	}
)

// damaged fills a volume for each script, and then runs that in it.
func (s share) damaged(t *testing.T, scripts map[string]string, test func(t *testing.T, volume, want string)) {
	t.Helper()
	names, wants, all := slices.Sorted(maps.Keys(scripts)), map[string]string{}, ""
	volumeOf := strings.NewReplacer(" ", "-", ",", "").Replace
	for _, name := range names {
		s.provision(t, volumeOf(name))
		m := s.mount(t, s.a, volumeOf(name))
		wants[name] = m.Sh(t, awkwardTree+listAll)
		m.Unmount()
		all += "cd " + volumeOf(name) + "; " + scripts[name] + "cd ..; "
	}
	s.whileStopped(t, all)
	for _, name := range names {
		t.Run(name, func(t *testing.T) { test(t, volumeOf(name), wants[name]) })
	}
}

func TestDamagedTablesAreRestoredFromTheNames(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		s.damaged(t, damagedTables, func(t *testing.T, volume, want string) {
			if m, err := s.tryMount(t, s.b, volume, "ro"); err == nil {
				m.Expect(t, listAll, want)
				m.Unmount()
			} else if !strings.Contains(err.Error(), "fusenfs owners restore") {
				t.Errorf("the refusal names no repair: %v", err)
			}
			// The walk must not take the damage for the truth.
			s.walk(t, s.a, volume)
			s.expectListing(t, volume, want, "ro")
		})
	})
}

func TestDamagedNamesAreIndexedAgain(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		s.damaged(t, damagedNames, func(t *testing.T, volume, want string) {
			s.onDisk(t, "cp -a "+volume+" early-"+volume)
			s.expectRefusal(t, "early-"+volume, "fusenfs owners")

			s.expectListing(t, volume, want, "ro")
			s.walk(t, s.a, volume)
			s.onDisk(t, "cp -a "+volume+" late-"+volume)
			s.expectListing(t, "late-"+volume, want)
		})
	})
}

func TestAStoreBeyondRepairIsRefusedAndKept(t *testing.T) {
	onAShare(t, func(t *testing.T, s share) {
		scripts := map[string]string{
			"empty tables, cut names":               damagedTables["empty tables"] + damagedNames["cut names"],
			"no tables, no names":                   loseTables + loseNames,
			"no tables, only the mark of the names": loseTables + "find .fusenfs/owners/names -type f ! -name complete -delete; ",
			// Only the header has the fsGroup.
			"no header":    "rm .fusenfs/owners/header; ",
			"a cut header": "truncate -s 20 .fusenfs/owners/header; ",
		}
		s.damaged(t, scripts, func(t *testing.T, volume, _ string) {
			contents := "find " + volume + "/.fusenfs -type f -exec cksum {} + | sort"
			before := s.onDisk(t, contents)
			s.expectRefusal(t, volume, "fusenfs owners")
			s.expectRefusal(t, volume, "fusenfs owners", "ro")
			for _, command := range []string{"restore", "export"} {
				if out, err := s.ownersCommand(t, volume, "", command); err == nil {
					t.Errorf("%s gave %s", command, out)
				}
			}
			expect(t, "what is left of the store", s.onDisk(t, contents), before)
		})
	})
}

func TestABackupThatSkippedLargeFilesShowsNoWrongOwner(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		m := s.mount(t, s.a, "volume")
		m.Sh(t, "touch $(seq 100); chown 999:998 *")
		m.Unmount()
		s.whileStopped(t, "find volume/.fusenfs -type f -size +2k -delete")
		if m, err := s.tryMount(t, s.b, "volume"); err == nil {
			m.Expect(t, "stat -c %u:%g * | uniq", "999:998")
		} else if !strings.Contains(err.Error(), "fusenfs owners") {
			t.Errorf("the refusal names no repair: %v", err)
		}
	})
}
