package ownership

import (
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
)

func TestUnmappedIDsGetAMappedSubstitute(t *testing.T) {
	n := Namespace{
		uids: options.IDMap{{Inside: 0, Outside: 1000, Count: 1}, {Inside: 1, Outside: 100000, Count: 65536}},
		gids: options.IDMap{{Inside: 0, Outside: 1000, Count: 100}},
	}
	got := [...]uint32{n.ShowUID(65536), n.ShowUID(65537), n.ShowUID(nfs.UnknownID), n.ShowGID(5), n.ShowGID(100)}
	if want := [...]uint32{65536, 65534, 65534, 5, 99}; got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}
