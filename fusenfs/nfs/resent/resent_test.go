package resent

import (
	"context"
	"errors"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
)

// server has one file, under every name.
type server struct {
	nfs.Namespace
	attr nfs.Attr
	err  error
}

func (s server) Lookup(context.Context, nfs.Handle, string) (nfs.Entry, error) {
	return nfs.Entry{Handle: "found", Attr: s.attr}, s.err
}

func (server) ReadLink(context.Context, nfs.Handle) (string, error) { return "target", nil }

func (server) GetAttr(context.Context, nfs.Handle) (nfs.Attr, error) { return nfs.Attr{FileID: 7}, nil }

func TestOutcomes(t *testing.T) {
	mark := nfs.Time{Sec: 1000, Nsec: 123456789}
	create := func(what nfs.Object, s server) Check {
		Mark(&what, mark)
		return Create(s, "dir", "name", what, time.Time{})
	}
	file := func(atime, ctime uint32, size uint64) Check {
		attr := nfs.Attr{Type: nfs.Regular, Size: size, Atime: nfs.Time{Sec: 1000, Nsec: atime}, Ctime: nfs.Time{Sec: 1000, Nsec: ctime}}
		attr.Mtime = attr.Atime
		return create(nfs.Object{Type: nfs.Regular}, server{attr: attr})
	}
	symlink := server{attr: nfs.Attr{Type: nfs.Symlink}}
	link := func(attr nfs.Attr) Check { return Link(server{attr: attr}, "h", "dir", "name") }
	for what, c := range map[string]struct {
		check     Check
		got, want error
	}{
		"our file":                     {file(mark.Nsec, 1, 9), nfs.ErrExist, nil},
		"ours, in microseconds":        {file(123456000, 1, 0), nfs.ErrExist, nil},
		"ours, in whole seconds":       {file(0, 0, 0), nfs.ErrExist, nil},
		"a written file of the second": {file(0, 0, 9), nfs.ErrExist, nfs.ErrExist},
		"a file with a set time":       {file(0, 1, 0), nfs.ErrExist, nfs.ErrExist},
		"another's file":               {file(123456788, 123456788, 0), nfs.ErrExist, nfs.ErrExist},
		"another refusal":              {file(mark.Nsec, 1, 0), nfs.ErrAccess, nfs.ErrAccess},
		"another type":                 {create(nfs.Object{Type: nfs.FIFO}, server{attr: nfs.Attr{Type: nfs.Regular, Atime: mark}}), nfs.ErrExist, nfs.ErrExist},
		"our symlink":                  {create(nfs.Object{Type: nfs.Symlink, Target: "target"}, symlink), nfs.ErrExist, nil},
		"another's symlink":            {create(nfs.Object{Type: nfs.Symlink, Target: "other"}, symlink), nfs.ErrExist, nfs.ErrExist},
		"our link":                     {link(nfs.Attr{FileID: 7}), nfs.ErrExist, nil},
		"a link of another file":       {link(nfs.Attr{FileID: 8}), nfs.ErrExist, nfs.ErrExist},
		"a link on another filesystem": {link(nfs.Attr{FileID: 7, FSID: nfs.FSID{Major: 1}}), nfs.ErrExist, nfs.ErrExist},
		"a remove":                     {Remove("dir", "name"), nfs.ErrNoEnt, nil},
		"our rename":                   {Rename(server{}, "dir", "old", "dir", "name"), nfs.ErrNoEnt, nil},
		"a refused look":               {Rename(server{err: nfs.ErrAccess}, "dir", "old", "dir", "name"), nfs.ErrNoEnt, nfs.ErrNoEnt},
		"an unanswered look":           {Rename(server{err: nfs.ErrTimeout}, "dir", "old", "dir", "name"), nfs.ErrNoEnt, nfs.ErrTimeout},
	} {
		if _, err := c.check.Outcome(t.Context(), c.got); !errors.Is(err, c.want) {
			t.Errorf("%s gave %v, want %v", what, err, c.want)
		}
	}
}

func TestHalfMadeFile(t *testing.T) {
	began := time.Unix(1000, 5e8)
	born := func(after time.Duration) nfs.Attr {
		at := nfs.TimeOf(began.Add(after))
		return nfs.Attr{Type: nfs.Regular, Atime: at, Mtime: at, Ctime: at}
	}
	written, stamped := born(0), born(0)
	written.Size, stamped.Atime.Nsec = 1, 123000
	for what, attr := range map[string]nfs.Attr{"older": born(-time.Second / 10), "later": born(2 * time.Second), "written": written, "stamped": stamped} {
		if isHalfMade(attr, began) {
			t.Errorf("another client's file passed for ours: %s", what)
		}
	}
	if !isHalfMade(born(time.Millisecond), began) || !isHalfMade(born(-time.Second/2), began) {
		t.Error("our own file was not recognised, with fine times or with whole seconds")
	}
}
