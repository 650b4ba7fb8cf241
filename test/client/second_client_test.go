package client

import (
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	second "github.com/willscott/go-nfs-client/nfs"
	secondrpc "github.com/willscott/go-nfs-client/nfs/rpc"

	"fusenfs.io/csi/test/lab"
)

// TestSecondClient has another implementation read what a real mount wrote over NFSv3.
func TestSecondClient(t *testing.T) {
	t.Parallel()
	g := lab.StartGanesha(t, lab.GaneshaConfig{Graceless: true})
	m := lab.NewNamespace(t).Mount(t, g.Source(lab.AllSquash), "vers=3")
	data := lab.Data(3, 3<<20+5)
	f := m.Process(t).Open(t, "big", os.O_WRONLY|os.O_CREATE)
	lab.Check(t, f.Write(data))
	lab.Check(t, f.Sync())
	m.Sh(t, `mkdir dir; echo text >dir/old; mv dir/old dir/new; ln dir/new dir/hard; ln -s new dir/soft
		echo gone >dir/gone; rm dir/gone; echo more >>dir/hard; chown 1234:5678 dir/new; touch -d @1000000000.5 dir/new`)
	g.Crash()

	mountd, err := second.DialMount(g.Host, 0)
	lab.Check(t, err)
	defer mountd.Close()
	target, err := mountd.Mount(lab.AllSquash, secondrpc.NewAuthUnix("second", 0, 0).Auth())
	lab.Check(t, err)
	defer target.Close()
	read := func(path string) []byte {
		file, err := target.Open(path)
		lab.Check(t, err)
		contents, err := io.ReadAll(file)
		lab.Check(t, err)
		return contents
	}
	lab.ExpectData(t, "big", read("big"), data)
	expect(t, "dir/new", string(read("dir/new")), "text\nmore\n")

	entries, err := target.ReadDirPlus("dir")
	lab.Check(t, err)
	var listing []string
	for _, entry := range entries {
		if attr := entry.Attr.Attr; entry.FileName == "soft" {
			listing = append(listing, fmt.Sprint("soft type ", attr.Type))
		} else if !entry.IsDir() {
			listing = append(listing, fmt.Sprint(entry.FileName, " links ", attr.Nlink, " uid ", attr.UID, " mtime ", entry.ModTime().UnixMilli()))
		}
	}
	slices.Sort(listing)
	expect(t, "the listing", fmt.Sprintf("%q", listing),
		`["hard links 2 uid 65534 mtime 1000000000500" "new links 2 uid 65534 mtime 1000000000500" "soft type 5"]`)
}
