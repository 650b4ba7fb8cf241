package options

import (
	"fmt"
	"strings"
	"testing"
)

func TestMovesAsPeopleTypeThem(t *testing.T) {
	moves, err := ParseMoves([]string{
		"second=third.example.", " NAS.Example. = Second ", "nas.example=second.", "[FD00:0::1]=[fd00::0:2]", "::ffff:192.0.2.1=nas.example",
	})
	if err != nil {
		t.Fatal(err)
	}
	for server, want := range map[string]string{
		"nas.example":  "nas.example second. third.example.",
		"nas.example.": "nas.example. second. third.example.",
		"192.0.2.1":    "192.0.2.1 nas.example second. third.example.",
		"fd00::1":      "fd00::1 fd00::2",
		"nas":          "nas",
	} {
		if got := strings.Join(moves.Names(server), " "); got != want {
			t.Errorf("%s leads to %q, want %q", server, got, want)
		}
	}
}

func TestMovesThatAreRefused(t *testing.T) {
	for entries, want := range map[string]string{
		"nas":                     "write OLD=NEW",
		"=nas":                    "neither a host name",
		"nas=":                    "neither a host name",
		"a=b=c":                   "neither a host name",
		"a:/export=b:/export":     "neither a host name",
		"a=b:2049":                "has a port",
		"a=b A.=c":                "both b and c",
		"a=A.":                    "circle",
		"a=b c=a b=c":             "from b to c to a to b",
		"fd00::1=b b=[fd00:0::1]": "circle",
	} {
		if _, err := ParseMoves(strings.Fields(entries)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gives %v, want %q", entries, err, want)
		}
	}
}
