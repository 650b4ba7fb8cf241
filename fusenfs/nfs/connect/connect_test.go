package connect

import (
	"errors"
	"strings"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/state"
)

// TestVersion1Record shows whom each record leads to by who misses the rest of the state.
func TestVersion1Record(t *testing.T) {
	for record, want := range map[string]string{"3": "NFSv3", "4.1": "NFSv4", "4.2": "NFSv4", "5": "no NFS version"} {
		store, err := state.New("test")
		if err == nil {
			defer store.Close()
			_, err = store.Put(0x600, []byte(record))
		}
		if err != nil {
			t.Fatal(err)
		}
		if _, err := Resume(nfs.Config{State: store}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", record, err, want)
		}
	}
	if _, err := Resume(nfs.Config{}); !errors.Is(err, state.ErrUnreadable) {
		t.Errorf("no state gave %v", err)
	}
}
