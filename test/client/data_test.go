package client

import (
	"errors"
	"testing"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

func testReadWrite(t *testing.T, s site) {
	m := s.dial(t)
	f, size := m.create("file"), min(m.Info().MaxRead, m.Info().MaxWrite)
	const offset = 1<<32 + 1
	data := lab.Data(1, size)
	written, err := m.Write(m.ctx, f, nfs.Write{Offset: offset, Data: data})
	lab.Check(t, err)
	committed, err := m.Commit(m.ctx, f)
	lab.Check(t, err)
	expect(t, "the verifier", committed.Verifier, written.Verifier)
	expect(t, "being stable", committed.Stable, true)

	buf := make([]byte, size)
	n, _, err := m.Read(m.ctx, nfs.File{Handle: f.Handle}, offset, buf)
	lab.Check(t, err)
	lab.ExpectData(t, "a whole read", buf[:n], data)
	n, eof, err := m.Read(m.ctx, f, offset+7, buf)
	lab.Check(t, err)
	lab.ExpectData(t, "a read past the end", buf[:n], data[7:])
	expect(t, "eof", eof, true)
	n, eof, err = m.Read(m.ctx, f, offset+uint64(size), buf)
	lab.Check(t, err)
	expect(t, "an empty read at the end", n == 0 && eof, true)

	mtime := nfs.Time{Sec: 1e9}
	written, err = m.Write(m.ctx, f, nfs.Write{Data: []byte("odd"), Stable: true, Then: &nfs.SetAttr{Mtime: &nfs.SetTime{Time: mtime}}})
	lab.Check(t, err)
	expect(t, "being stable", written.Stable, true)
	expect(t, "the mtime", written.Attr.Mtime, mtime)
}

func testManyConnections(t *testing.T, s site) {
	const blocks, size = 48, 16 << 10
	s, proxy := s.proxied(t)
	m := s.dial(t, "nconnect=4")
	f, data := m.create("file"), lab.Data(2, blocks*size)
	got := make([]byte, len(data))
	var calls errgroup.Group
	for i := range blocks {
		calls.Go(func() error {
			if i%16 == 8 {
				proxy.DropConnections()
			}
			_, err := m.Write(m.ctx, f, nfs.Write{Offset: uint64(i * size), Data: data[i*size:][:size]})
			if err == nil {
				_, _, err = m.Read(m.ctx, f, uint64(i*size), got[i*size:][:size])
			}
			return err
		})
	}
	lab.Check(t, calls.Wait())
	lab.ExpectData(t, "the file", got, data)
}

func testOpens(t *testing.T, s site) {
	m := s.dial(t)
	first := m.create("file")
	lab.Check(t, m.write(first, "one"))
	m.Close(first)
	if m.write(first, "two") == nil {
		t.Error("a closed file took a write")
	}
	f, attr, err := m.Open(m.ctx, nfs.File{Handle: first.Handle}, nfs.ReadAccess)
	lab.Check(t, err)
	expect(t, "the size", attr.Size, 3)
	expect(t, "a new OpenID", f.Open != first.Open && f.Open != 0, true)
	wider, _, err := m.Open(m.ctx, f, nfs.WriteAccess)
	lab.Check(t, err)
	expect(t, "the widened file", wider, f)
	lab.Check(t, m.write(f, "two"))
	m.expectContents(f, "two")
	_, _, err = m.Open(m.ctx, nfs.File{Handle: m.root}, nfs.ReadAccess)
	lab.ExpectError(t, "opening a directory", err, nfs.ErrIsDir)

	dropped := m.open("file")
	m.resume()
	m.Prune(func(id nfs.OpenID) bool { return id == f.Open }, func(uint64) bool { return false })
	m.expectContents(f, "two")
	if m.write(dropped, "six") == nil {
		t.Error("a pruned file took a write")
	}
	expect(t, "a successor's OpenID being new", m.open("file").Open > dropped.Open, true)
}

// testOptionalCalls allows each call to be unsupported, and nothing else but the right result.
func testOptionalCalls(t *testing.T, s site) {
	m := s.dial(t)
	f, copied := m.create("file"), m.create("copy")
	lab.Check(t, m.write(f, "data"))
	supported := func(err error) bool {
		t.Helper()
		if s.version != "4.2" {
			lab.ExpectError(t, "a call of NFSv4.2", err, nfs.ErrNotSupp)
		}
		if !errors.Is(err, nfs.ErrNotSupp) {
			lab.Check(t, err)
		}
		return err == nil
	}
	if n, err := m.Copy(m.ctx, f, 1, copied, 0, 3); supported(err) {
		m.expectContents(copied, "ata"[:n])
	}
	if at, err := m.Seek(m.ctx, f, 0, true); supported(err) {
		expect(t, "the first hole", at, 4)
	}
	if _, err := m.Deallocate(m.ctx, f, 1, 2); supported(err) {
		m.expectContents(f, "d\x00\x00a")
	}
	if attr, err := m.Allocate(m.ctx, f, 0, 8192); supported(err) {
		expect(t, "the size", attr.Size, 8192)
	}
	if err := m.SetXattr(m.ctx, f.Handle, "key", []byte("value"), nfs.XattrCreate); supported(err) {
		value, err := m.GetXattr(m.ctx, f.Handle, "key")
		lab.Check(t, err)
		expect(t, "the value", string(value), "value")
		lab.Check(t, m.RemoveXattr(m.ctx, f.Handle, "key"))
		names, err := m.ListXattrs(m.ctx, f.Handle)
		lab.Check(t, err)
		expect(t, "the number of names", len(names), 0)
	}
}

func testTruncate(t *testing.T, s site) {
	m := s.dial(t)
	f, data := m.create("file"), string(lab.Data(4, 10000))
	lab.Check(t, m.write(f, data))
	for _, size := range []uint64{5000, 9000} {
		_, err := m.SetAttr(m.ctx, f, nfs.SetAttr{Size: &size})
		lab.Check(t, err)
	}
	m.expectContents(f, data[:5000]+string(make([]byte, 4000)))
}

func testXattrs(t *testing.T, s site) {
	m := s.dial(t)
	h := m.create("file").Handle
	set := func(value string, mode nfs.XattrMode) error { return m.SetXattr(m.ctx, h, "key", []byte(value), mode) }
	if !m.Info().Xattrs {
		lab.ExpectError(t, "SetXattr", set("one", nfs.XattrEither), nfs.ErrNotSupp)
		return
	}
	lab.ExpectError(t, "replacing a missing name", set("one", nfs.XattrReplace), nfs.ErrNoXattr)
	lab.ExpectError(t, "removing a missing name", m.RemoveXattr(m.ctx, h, "key"), nfs.ErrNoXattr)
	lab.Check(t, set("one", nfs.XattrEither))
	lab.Check(t, set("two", nfs.XattrReplace))
	lab.ExpectError(t, "creating a name again", set("six", nfs.XattrCreate), nfs.ErrExist)
	value, err := m.GetXattr(m.ctx, h, "key")
	lab.Check(t, err)
	expect(t, "the value", string(value), "two")
}
