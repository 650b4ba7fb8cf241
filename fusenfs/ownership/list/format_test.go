package list

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

// Every later release must still read this.
const version1 = `fusenfs owners 1
fsgroup 3001
d 0 3001 2775 "."
f 999 4294967295 4600 "a b/caf\u00e9\n\xff\"\\"
l 1 2 0777 "link"
end
`

func reprint(t *testing.T, text string) string {
	t.Helper()
	list, err := Parse(strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := list.Print(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestVersion1(t *testing.T) {
	list, err := Parse(strings.NewReader(version1))
	if err != nil {
		t.Fatal(err)
	}
	want := Entry{nfs.Regular, ownership.Owner{UID: 999, GID: nfs.UnknownID, Mode: 0o4600}, "a b/café\n\xff\"\\"}
	if got := list.lines[want.Path].Entry; got != want || *list.Group != 3001 || len(list.lines) != 3 {
		t.Errorf("read %+v", list)
	}
	if got := reprint(t, version1); got != version1 {
		t.Errorf("wrote %s", got)
	}
}

func TestListsAsEditorsSaveThem(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(version1)
	for name, text := range map[string]string{
		"CRLF":             strings.ReplaceAll(version1, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(version1, "\n", "\r"),
		"byte order mark":  "\ufeff" + version1,
		"UTF-16":           utf16,
		"no final newline": strings.TrimSpace(version1),
		"spaces, comments": strings.ReplaceAll(version1, "\n", " \n\n# note\n\t"),
		"typed":            strings.NewReplacer("l 1 2 0777 \"link\"", "L\t1  2 777 \"./link/\"", `\u00e9`, "é", "end", "END", "fusenfs", "FuseNFS").Replace(version1),
		"a line twice":     strings.Replace(version1, "end", "l 1 2 0777 \"link\"\nend", 1),
	} {
		t.Run(name, func(t *testing.T) {
			if got := reprint(t, text); got != version1 {
				t.Errorf("read as %s", got)
			}
		})
	}
}

func TestDamageIsReportedWithItsLine(t *testing.T) {
	for _, c := range []struct{ old, damaged, want string }{
		{version1, "", "empty"},
		{"fusenfs owners 1\n", "", "line 1: a list from"},
		{"owners 1", "owners 2", "line 1: the list has version 2"},
		{"end\n", "", "line 5: the list stops here"},
		{"end\n", "end\nf 1 1 644 \"x\"", "line 7: text follows"},
		{"l 1 2", "x 1 2", "line 5: the type"},
		{"l 1 2", "l postgres 2", "line 5: the owner"},
		{"l 1 2", "l 1 4294967296", "line 5: the group"},
		{"l 1 2", "l 1", "line 5: expected"},
		{"0777", "0778", "line 5: the mode"},
		{"0777", "10777", "line 5: the mode"},
		{`"link"`, `"li`, "line 5: the path"},
		{`"link"`, `"../link"`, "line 5: the path"},
		{`"link"`, "\"caf\xe9\"", "line 5: the path is not UTF-8"},
		{`"link"`, `"./"`, "line 5: line 3 says otherwise"},
		{`link`, strings.Repeat("x", maxLine), "line 5: longer than"},
	} {
		_, err := Parse(strings.NewReader(strings.Replace(version1, c.old, c.damaged, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.40q: got %v, want %q", c.damaged, err, c.want)
		}
	}
}

func TestAnyNameRoundTrips(t *testing.T) {
	nameByte := rapid.Byte().Filter(func(b byte) bool { return b != 0 && b != '/' })
	rapid.Check(t, func(t *rapid.T) {
		name := string(rapid.SliceOfN(nameByte, 1, 40).Filter(func(b []byte) bool { return string(b) != ".." }).Draw(t, "name"))
		var out strings.Builder
		w := NewWriter(&out, nil)
		w.Add(Entry{Type: nfs.FIFO, Path: name})
		if err := w.Close(); err != nil {
			t.Fatal(err)
		}
		if list, err := Parse(strings.NewReader(out.String())); err != nil || list.lines[name].Path != name {
			t.Fatalf("%s gave %+v, %v", out.String(), list, err)
		}
	})
}
