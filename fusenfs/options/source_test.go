package options

import (
	"strings"
	"testing"
)

func TestParseSource(t *testing.T) {
	for text, want := range map[string]string{
		"nas:/":                     "nas:/",
		" NAS.Example:/Export//a/ ": "nas.example:/Export/a",
		"10.0.0.1:/a b/c:/d":        "10.0.0.1:/a b/c:/d",
		"[FD00:0::1]:/export":       "[fd00::1]:/export",
		"fd00::1:/export":           "[fd00::1]:/export",
		"[fe80::1%eth0]:/x":         "[fe80::1%eth0]:/x",
		"nfs.storage.svc.:/./x\r\n": "nfs.storage.svc.:/x",
		"nfs:/export":               "nfs:/export",
	} {
		source, err := ParseSource(text)
		if err != nil || source.String() != want || strings.Contains(source.Server, "[") {
			t.Errorf("ParseSource(%q) = %#v, %v; want %s", text, source, err, want)
		}
	}
}

func TestBadSources(t *testing.T) {
	for text, want := range map[string]string{
		"nas":              "write SERVER:/PATH",
		"nas:export":       "write SERVER:/PATH",
		"nfs://nas/export": "write SERVER:/PATH",
		":/export":         "neither a host name nor",
		"a,b:/export":      "neither a host name nor",
		"[nas]:/export":    "neither a host name nor",
		"nas:2049:/export": "port=2049",
		"nas:/a/../b":      `has ".."`,
		"nas:/a\x00b":      "control character",

		"nas:/" + strings.Repeat("a", 2000): "longer than 1024 bytes",
	} {
		if _, err := ParseSource(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSource(%.40q) = %v, want %q", text, err, want)
		}
	}
}

func TestNewSource(t *testing.T) {
	if source, err := NewSource("fd00::1", "export/"); err != nil || source.String() != "[fd00::1]:/export" {
		t.Errorf("got %v, %v", source, err)
	}
	if _, err := NewSource("nas", " "); err == nil {
		t.Error("an empty share was taken for the server's root")
	}
}
