package owners

import (
	"encoding/hex"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/state"
)

func TestTieIsSavedAsDocumented(t *testing.T) {
	store, err := state.New("test")
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	table := &Table{config: Config{State: store}, background: t.Context()}
	dir := ownership.Cached{Key: ownership.Key{FileID: 0x0102030405060708, Nonce: 0x11121314}}
	saved := table.saveTie(tie{dir: "dir", name: "name", at: place{dir: dir}, stamp: 0x2122232425262728})
	want := strings.ReplaceAll("0102030405060708 11121314 2122232425262728 00000004 6e616d65 646972", " ", "")
	if got := hex.EncodeToString(saved.Bytes()); tieKind != 0x305 || got != want {
		t.Errorf("the record has the kind %#x and the bytes %s; want %s", tieKind, got, want)
	}
}
