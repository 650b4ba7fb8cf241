package nfs3

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	theirs "github.com/buildbarn/go-xdr/pkg/protocols/nfsv3"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

var file = nfs.File{Handle: "file"}

func attrReply(id uint64) io.WriterTo {
	return &theirs.Getattr3res_NFS3_OK{Resok: theirs.Getattr3resok{ObjAttributes: theirs.Fattr3{Type: theirs.NF3REG, Fileid: id}}}
}

func (s *script) expectWrite(offset uint64, data string, asked theirs.StableHow, count uint32, got theirs.StableHow, boot byte) {
	s.expect(procWrite, &theirs.Write3args{File: fh(file.Handle), Offset: offset, Count: uint32(len(data)), Stable: asked, Data: []byte(data)},
		&theirs.Write3res_NFS3_OK{Resok: theirs.Write3resok{FileWcc: noChange, Count: count, Committed: got, Verf: [8]byte{boot}}})
}

func (s *script) expectCommit(boot byte) {
	s.expect(procCommit, nil, &theirs.Commit3res_NFS3_OK{Resok: theirs.Commit3resok{FileWcc: noChange, Verf: [8]byte{boot}}})
}

func readReply(count uint32, data string, eof bool) io.WriterTo {
	return &theirs.Read3res_NFS3_OK{Resok: theirs.Read3resok{FileAttributes: noAttr, Count: count, Eof: eof, Data: []byte(data)}}
}

func listReply(eof bool, names ...string) io.WriterTo {
	var entries *theirs.Entry3
	for i, name := range slices.Backward(names) {
		entries = &theirs.Entry3{Name: name, Cookie: uint64(i + 1), Nextentry: entries}
	}
	return &theirs.Readdir3res_NFS3_OK{Resok: theirs.Readdir3resok{DirAttributes: noAttr, Reply: theirs.Dirlist3{Entries: entries, Eof: eof}}}
}

func TestJukeboxIsRetried(t *testing.T) {
	s := newScript(t)
	s.expect(procGetAttr, nil, refusal(statusJukebox))
	s.expect(procGetAttr, nil, refusal(statusJukebox))
	s.expect(procGetAttr, nil, attrReply(7))
	if attr, err := s.GetAttr(s.ctx, "file"); err != nil || attr.FileID != 7 {
		t.Errorf("got %+v, %v", attr, err)
	}
	// JUKEBOX means that nothing was done, so the refusal after it is true.
	s.expect(procRemove, nil, refusal(statusJukebox))
	s.expect(procRemove, nil, refusal(nfs.ErrNoEnt))
	if _, err := s.Remove(s.ctx, "dir", "name"); !errors.Is(err, nfs.ErrNoEnt) {
		t.Errorf("got %v", err)
	}
}

func TestShortReadIsFinished(t *testing.T) {
	s, buf := newScript(t), make([]byte, 8)
	s.expect(procRead, nil, readReply(3, "abc", false))
	s.expect(procRead, &theirs.Read3args{File: fh(file.Handle), Offset: 13, Count: 5}, readReply(2, "de", true))
	if n, eof, err := s.Read(s.ctx, file, 10, buf); err != nil || !eof || string(buf[:n]) != "abcde" {
		t.Errorf("got %q, %v, %v", buf[:n], eof, err)
	}
}

func TestShortWriteStartsAgainAfterAReboot(t *testing.T) {
	s := newScript(t)
	s.expectWrite(0, "abcde", theirs.UNSTABLE, 2, theirs.UNSTABLE, 1)
	s.expectWrite(2, "cde", theirs.UNSTABLE, 3, theirs.UNSTABLE, 2)
	s.expectWrite(0, "abcde", theirs.UNSTABLE, 4, theirs.UNSTABLE, 2)
	s.expectWrite(4, "e", theirs.UNSTABLE, 1, theirs.FILE_SYNC, 2)
	if got, err := s.Write(s.ctx, file, nfs.Write{Data: []byte("abcde")}); err != nil || got != (nfs.Written{Verifier: nfs.Verifier{2}}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestStableWriteIsCommittedIfTheServerDidNot(t *testing.T) {
	s := newScript(t)
	s.expectWrite(0, "abc", theirs.FILE_SYNC, 3, theirs.UNSTABLE, 1)
	s.expectCommit(2)
	s.expectWrite(0, "abc", theirs.FILE_SYNC, 3, theirs.DATA_SYNC, 2)
	s.expectCommit(2)
	if got, err := s.Write(s.ctx, file, nfs.Write{Data: []byte("abc"), Stable: true}); err != nil || !got.Stable {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestOmittedPartsAreFetched(t *testing.T) {
	s := newScript(t)
	expectLookup := func() {
		s.expect(procLookup, nil, &theirs.Lookup3res_NFS3_OK{Resok: theirs.Lookup3resok{Object: fh("file"), ObjAttributes: noAttr, DirAttributes: noAttr}})
		s.expect(procGetAttr, &theirs.Getattr3args{Object: fh("file")}, attrReply(7))
	}
	s.expect(procCreate, nil, &theirs.Create3res_NFS3_OK{Resok: theirs.Create3resok{Obj: &theirs.PostOpFh3_FALSE{}, ObjAttributes: noAttr, DirWcc: noChange}})
	expectLookup()
	if created, err := s.Create(s.ctx, "dir", "name", nfs.SetAttr{}); err != nil || created.Handle != "file" || created.Attr.FileID != 7 {
		t.Errorf("got %+v, %v", created, err)
	}

	s.expect(procReadDirPlus, nil, refusal(nfs.ErrNotSupp))
	s.expect(procReadDir, nil, listReply(false, ".", "name"))
	expectLookup()
	page, err := s.ReadDir(s.ctx, "dir", nfs.Cursor{})
	if err != nil || len(page.Entries) != 1 || page.Entries[0].Handle != "file" || page.Entries[0].Attr.FileID != 7 {
		t.Errorf("got %+v, %v", page, err)
	}
	s.expect(procReadDir, nil, listReply(true, "removed"))
	s.expect(procLookup, nil, refusal(nfs.ErrNoEnt))
	if page, err := s.ReadDir(s.ctx, "dir", page.Next); err != nil || len(page.Entries) != 0 || !page.EOF {
		t.Errorf("got %+v, %v", page, err)
	}
}

func TestMalformedRepliesFailOnlyTheirCall(t *testing.T) {
	s := newScript(t)
	s.noPlus.Store(true)
	malformed := func(what string, err error) {
		if !errors.Is(err, xdr.ErrMalformed) {
			t.Errorf("%s gave %v", what, err)
		}
	}
	for what, reply := range map[string]io.WriterTo{
		"too much data": readReply(5, "abcde", true),
		"a false count": readReply(3, "ab", true),
		"no progress":   readReply(0, "", false),
		"a cut reply":   bytes.NewReader(make([]byte, 8)),
	} {
		s.expect(procRead, nil, reply)
		_, _, err := s.Read(s.ctx, file, 0, make([]byte, 4))
		malformed(what, err)
	}
	for _, count := range []uint32{0, 4} {
		s.expectWrite(0, "abc", theirs.UNSTABLE, count, theirs.UNSTABLE, 1)
		_, err := s.Write(s.ctx, file, nfs.Write{Data: []byte("abc")})
		malformed("a false count", err)
	}
	for _, reply := range []io.WriterTo{listReply(true, "../up"), listReply(true, ""), listReply(true, "nul\x00"), listReply(false)} {
		s.expect(procReadDir, nil, reply)
		_, err := s.ReadDir(s.ctx, "dir", nfs.Cursor{})
		malformed("a listing", err)
	}
}
