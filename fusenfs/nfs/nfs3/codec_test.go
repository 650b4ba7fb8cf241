package nfs3

import (
	"bytes"
	"math"
	"reflect"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/mount"
	theirs "github.com/buildbarn/go-xdr/pkg/protocols/nfsv3"
	theirnlm "github.com/buildbarn/go-xdr/pkg/protocols/nlm"
	"pgregory.net/rapid"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// draw makes each random value twice: as ours, and as buildbarn/go-xdr's.
type draw struct{ *rapid.T }

func (d draw) word() uint32  { return rapid.Uint32().Draw(d.T, "word") }
func (d draw) hyper() uint64 { return rapid.Uint64().Draw(d.T, "hyper") }
func (d draw) flag() bool    { return rapid.Bool().Draw(d.T, "flag") }

// name is ASCII, as go-xdr takes nothing else.
func (d draw) name() string { return rapid.StringMatching(`[a-z][ -.0-~]{0,40}`).Draw(d.T, "name") }

func (d draw) handle() nfs.Handle {
	return nfs.Handle(rapid.SliceOfN(rapid.Byte(), 1, maxHandle).Draw(d.T, "handle"))
}

func (d draw) time() (nfs.Time, theirs.Nfstime3) {
	sec, nsec := d.word(), d.word()%1e9
	return nfs.Time{Sec: int64(sec), Nsec: nsec}, theirs.Nfstime3{Seconds: sec, Nseconds: nsec}
}

func (d draw) attr() (nfs.Attr, *theirs.PostOpAttr_TRUE) {
	a := nfs.Attr{
		Type: nfs.FileType(1 + d.word()%7), Mode: d.word() & 0o7777, Nlink: d.word(), UID: d.word(), GID: d.word(),
		Size: d.hyper(), Used: d.hyper(), RdevMajor: d.word(), RdevMinor: d.word(), FSID: nfs.FSID{Major: d.hyper()}, FileID: d.hyper(),
	}
	b := theirs.Fattr3{
		Type: theirs.Ftype3(a.Type), Mode: a.Mode, Nlink: a.Nlink, Uid: a.UID, Gid: a.GID, Size: a.Size, Used: a.Used,
		Rdev: theirs.Specdata3{Specdata1: a.RdevMajor, Specdata2: a.RdevMinor}, Fsid: a.FSID.Major, Fileid: a.FileID,
	}
	a.Atime, b.Atime = d.time()
	a.Mtime, b.Mtime = d.time()
	a.Ctime, b.Ctime = d.time()
	a.Change = uint64(a.Ctime.Std().UnixNano())
	return a, &theirs.PostOpAttr_TRUE{Attributes: b}
}

func (d draw) change() (nfs.DirChange, theirs.WccData) {
	after, theirAfter := d.attr()
	change, wcc := nfs.DirChange{After: &after}, theirs.WccData{Before: &theirs.PreOpAttr_FALSE{}, After: theirAfter}
	if d.flag() {
		before, b := d.attr()
		change.Before, change.HasBefore = before.Change, true
		wcc.Before = &theirs.PreOpAttr_TRUE{Attributes: theirs.WccAttr{Size: before.Size, Mtime: b.Attributes.Mtime, Ctime: b.Attributes.Ctime}}
	}
	return change, wcc
}

// set always has an atime, or a create would make one up.
func (d draw) set() (set nfs.SetAttr, s theirs.Sattr3) {
	s = theirs.Sattr3{
		Mode: &theirs.SetMode3_default{}, Uid: &theirs.SetUid3_default{}, Gid: &theirs.SetGid3_default{},
		Size: &theirs.SetSize3_default{}, Mtime: &theirs.SetMtime_default{SetIt: theirs.DONT_CHANGE},
	}
	if v := d.word(); d.flag() {
		set.Mode, s.Mode = &v, &theirs.SetMode3_TRUE{Mode: v}
	}
	if v := d.word(); d.flag() {
		set.UID, s.Uid = &v, &theirs.SetUid3_TRUE{Uid: v}
	}
	if v := d.word(); d.flag() {
		set.GID, s.Gid = &v, &theirs.SetGid3_TRUE{Gid: v}
	}
	if v := d.hyper(); d.flag() {
		set.Size, s.Size = &v, &theirs.SetSize3_TRUE{Size: v}
	}
	atime, theirAtime := d.time()
	set.Atime, s.Atime = &nfs.SetTime{Time: atime}, &theirs.SetAtime_SET_TO_CLIENT_TIME{Atime: theirAtime}
	if mtime, theirMtime := d.time(); d.flag() {
		set.Mtime, s.Mtime = &nfs.SetTime{Time: mtime}, &theirs.SetMtime_SET_TO_CLIENT_TIME{Mtime: theirMtime}
	} else if d.flag() {
		set.Mtime, s.Mtime = &nfs.SetTime{Now: true}, &theirs.SetMtime_default{SetIt: theirs.SET_TO_SERVER_TIME}
	}
	return set, s
}

// same compares a call's results, given first, with the wanted ones.
func (d draw) same(got ...any) func(want ...any) {
	return func(want ...any) {
		d.Helper()
		if !reflect.DeepEqual(got, append(want, nil)) {
			d.Fatalf("got %+v, want %+v", got, want)
		}
	}
}

func TestNamespaceAgreesWithGoXDR(t *testing.T) {
	s := newScript(t)
	rapid.Check(t, func(rt *rapid.T) {
		d := draw{rt}
		h, dir, name, other := d.handle(), d.handle(), d.name(), d.name()
		attr, post := d.attr()
		change, wcc := d.change()
		change2, wcc2 := d.change()
		set, sattr := d.set()
		where, entry := theirs.Diropargs3{Dir: fh(dir), Name: name}, nfs.Entry{Handle: h, Attr: attr}

		s.expect(procGetAttr, &theirs.Getattr3args{Object: fh(h)}, &theirs.Getattr3res_NFS3_OK{Resok: theirs.Getattr3resok{ObjAttributes: post.Attributes}})
		d.same(s.GetAttr(s.ctx, h))(attr)
		s.expect(procSetAttr, &theirs.Setattr3args{Object: fh(h), NewAttributes: sattr, Guard: &theirs.Sattrguard3_FALSE{}},
			&theirs.Setattr3res_NFS3_OK{Resok: theirs.Setattr3resok{ObjWcc: wcc}})
		d.same(s.SetAttr(s.ctx, nfs.File{Handle: h}, set))(*change.After)
		s.expect(procLookup, &theirs.Lookup3args{What: where},
			&theirs.Lookup3res_NFS3_OK{Resok: theirs.Lookup3resok{Object: fh(h), ObjAttributes: post, DirAttributes: wcc.After}})
		d.same(s.Lookup(s.ctx, dir, name))(entry)
		s.expect(procReadLink, &theirs.Readlink3args{Symlink: fh(h)}, &theirs.Readlink3res_NFS3_OK{Resok: theirs.Readlink3resok{SymlinkAttributes: post, Data: other}})
		d.same(s.ReadLink(s.ctx, h))(other)

		made := &theirs.Create3res_NFS3_OK{Resok: theirs.Create3resok{Obj: &theirs.PostOpFh3_TRUE{Handle: fh(h)}, ObjAttributes: post, DirWcc: wcc}}
		s.expect(procCreate, &theirs.Create3args{Where: where, How: &theirs.Createhow3_GUARDED{ObjAttributes: sattr}}, made)
		d.same(s.Create(s.ctx, dir, name, set))(nfs.Created{Entry: entry, Dir: change, Open: nfs.OpenID(s.opens.last.Load())})
		s.expect(procMkdir, &theirs.Mkdir3args{Where: where, Attributes: sattr}, made)
		s.expect(procSymlink, &theirs.Symlink3args{Where: where, Symlink: theirs.Symlinkdata3{SymlinkAttributes: sattr, SymlinkData: other}}, made)
		s.expect(procMknod, &theirs.Mknod3args{Where: where, What: &theirs.Mknoddata3_NF3FIFO{PipeAttributes: sattr}}, made)
		s.expect(procMknod, &theirs.Mknod3args{Where: where, What: &theirs.Mknoddata3_NF3SOCK{PipeAttributes: sattr}}, made)
		for _, kind := range []nfs.FileType{nfs.Directory, nfs.Symlink, nfs.FIFO, nfs.Socket} {
			d.same(s.Make(s.ctx, dir, name, nfs.Object{Type: kind, Target: other, Set: set}))(nfs.Created{Entry: entry, Dir: change})
		}

		s.expect(procLink, &theirs.Link3args{File: fh(h), Link: where}, &theirs.Link3res_NFS3_OK{Resok: theirs.Link3resok{FileAttributes: post, LinkdirWcc: wcc}})
		d.same(s.Link(s.ctx, h, dir, name))(attr, change)
		s.expect(procRemove, &theirs.Remove3args{Object: where}, &theirs.Remove3res_NFS3_OK{Resok: theirs.Remove3resok{DirWcc: wcc}})
		d.same(s.Remove(s.ctx, dir, name))(change)
		s.expect(procRmdir, &theirs.Rmdir3args{Object: where}, &theirs.Rmdir3res_NFS3_OK{Resok: theirs.Rmdir3resok{DirWcc: wcc}})
		d.same(s.RemoveDir(s.ctx, dir, name))(change)
		s.expect(procRename, &theirs.Rename3args{From: where, To: theirs.Diropargs3{Dir: fh(h), Name: other}},
			&theirs.Rename3res_NFS3_OK{Resok: theirs.Rename3resok{FromdirWcc: wcc, TodirWcc: wcc2}})
		d.same(s.Rename(s.ctx, dir, name, h, other))(change, change2)

		from, next := nfs.Cursor{Cookie: d.hyper(), Verifier: nfs.Verifier{1}}, nfs.Cursor{Cookie: d.hyper(), Verifier: nfs.Verifier{2}}
		list := &theirs.Entryplus3{Name: name, Cookie: next.Cookie, NameAttributes: post, NameHandle: &theirs.PostOpFh3_TRUE{Handle: fh(h)}}
		list = &theirs.Entryplus3{Name: "..", NameAttributes: noAttr, NameHandle: &theirs.PostOpFh3_FALSE{}, Nextentry: list}
		s.expect(procReadDirPlus, &theirs.Readdirplus3args{Dir: fh(dir), Cookie: from.Cookie, Cookieverf: from.Verifier, Dircount: maxDirPage, Maxcount: maxDirPage},
			&theirs.Readdirplus3res_NFS3_OK{Resok: theirs.Readdirplus3resok{DirAttributes: wcc.After, Cookieverf: next.Verifier, Reply: theirs.Dirlistplus3{Entries: list, Eof: true}}})
		d.same(s.ReadDir(s.ctx, dir, from))(nfs.DirPage{Entries: []nfs.DirEntry{{Name: name, Cookie: next.Cookie, Entry: entry}}, Next: next, EOF: true, Dir: change.After})
	})
}

func TestDataAgreesWithGoXDR(t *testing.T) {
	s := newScript(t)
	rapid.Check(t, func(rt *rapid.T) {
		d := draw{rt}
		f, offset, data := nfs.File{Handle: d.handle()}, d.hyper(), rapid.SliceOfN(rapid.Byte(), 1, 3000).Draw(rt, "data")
		count, buf, verifier := uint32(len(data)), make([]byte, len(data)), nfs.Verifier{3, 7: 4}
		change, wcc := d.change()
		eof, stable, how := d.flag(), d.flag(), theirs.UNSTABLE
		if stable {
			how = theirs.FILE_SYNC
		}
		s.expect(procRead, &theirs.Read3args{File: fh(f.Handle), Offset: offset, Count: count},
			&theirs.Read3res_NFS3_OK{Resok: theirs.Read3resok{FileAttributes: wcc.After, Count: count, Eof: eof, Data: data}})
		d.same(s.Read(s.ctx, f, offset, buf))(len(data), eof)
		d.same(buf, nil)(data)
		s.expect(procWrite, &theirs.Write3args{File: fh(f.Handle), Offset: offset, Count: count, Stable: how, Data: data},
			&theirs.Write3res_NFS3_OK{Resok: theirs.Write3resok{FileWcc: wcc, Count: count, Committed: how, Verf: verifier}})
		d.same(s.Write(s.ctx, f, nfs.Write{Offset: offset, Data: data, Stable: stable}))(nfs.Written{Stable: stable, Verifier: verifier, Attr: change.After})
		s.expect(procCommit, &theirs.Commit3args{File: fh(f.Handle)}, &theirs.Commit3res_NFS3_OK{Resok: theirs.Commit3resok{FileWcc: wcc, Verf: verifier}})
		d.same(s.Commit(s.ctx, f))(nfs.Written{Stable: true, Verifier: verifier, Attr: change.After})

		space := nfs.FSStat{TotalBytes: d.hyper(), FreeBytes: d.hyper(), AvailBytes: d.hyper(), TotalFiles: d.hyper(), FreeFiles: d.hyper(), AvailFiles: d.hyper()}
		s.expect(procFSStat, &theirs.Fsstat3args{Fsroot: fh(f.Handle)}, &theirs.Fsstat3res_NFS3_OK{Resok: theirs.Fsstat3resok{
			ObjAttributes: wcc.After, Tbytes: space.TotalBytes, Fbytes: space.FreeBytes, Abytes: space.AvailBytes,
			Tfiles: space.TotalFiles, Ffiles: space.FreeFiles, Afiles: space.AvailFiles,
		}})
		d.same(s.StatFS(s.ctx, f.Handle))(space)
		s.expect(procFSInfo, &theirs.Fsinfo3args{Fsroot: fh(f.Handle)},
			&theirs.Fsinfo3res_NFS3_OK{Resok: theirs.Fsinfo3resok{ObjAttributes: noAttr, Rtmax: 64 << 20, Wtmax: 32 << 10, Maxfilesize: 1 << 40}})
		s.expect(procPathConf, &theirs.Pathconf3args{Object: fh(f.Handle)}, &theirs.Pathconf3res_NFS3_OK{Resok: theirs.Pathconf3resok{ObjAttributes: wcc.After, NameMax: 143}})
		check(rt, s.learnLimits(s.ctx, f.Handle))
		d.same(s.Info(), nil)(nfs.Info{Version: "3", MaxRead: 1 << 20, MaxWrite: 32 << 10, MaxName: 143, MaxFileSize: 1 << 40})
	})
}

func TestSideProtocolsAgreeWithGoXDR(t *testing.T) {
	s := newScript(t)
	rapid.Check(t, func(rt *rapid.T) {
		d := draw{rt}
		h, manager, cookie, reclaim := d.handle(), nlm{rpc: s.rpc, owner: ownerOf(d.name())}, make([]byte, 4), d.flag()
		lock := nfs.Lock{Start: d.hyper() >> 2, End: nfs.ToEnd, Exclusive: d.flag()}
		theirLock := theirnlm.Nlm4Lock{CallerName: manager.owner.caller, Fh: []byte(h), Oh: []byte(manager.owner.caller), Svid: int32(manager.owner.svid), LOffset: lock.Start}
		if d.flag() {
			theirLock.LLen = uint64(d.word()) + 1
			lock.End = lock.Start + theirLock.LLen - 1
		}
		s.expect(procLock, &theirnlm.Nlm4Lockargs{Cookie: cookie, Exclusive: lock.Exclusive, Alock: theirLock, Reclaim: reclaim, State: nsmState}, &theirnlm.Nlm4Res{})
		d.same(manager.lock(s.ctx, h, lock, reclaim))(true)
		s.expect(procUnlock, &theirnlm.Nlm4Unlockargs{Cookie: cookie, Alock: theirLock}, &theirnlm.Nlm4Res{Cookie: cookie})
		d.same(manager.unlock(s.ctx, h, lock))()
		s.expect(procTest, &theirnlm.Nlm4Testargs{Cookie: cookie, Exclusive: lock.Exclusive, Alock: theirLock}, &theirnlm.Nlm4Testres{TestStat: &theirnlm.Nlm4Testrply_NLM4_DENIED{
			Holder: theirnlm.Nlm4Holder{Exclusive: lock.Exclusive, Svid: math.MaxInt32, Oh: []byte(h), LOffset: lock.Start, LLen: theirLock.LLen},
		}})
		d.same(manager.test(s.ctx, h, lock))(&conflictingLock{lock, math.MaxInt32})

		granted := &mount.Mountres3_MNT3_OK{Mountinfo: mount.Mountres3Ok{Fhandle: []byte(h), AuthFlavors: []int32{390003, 1}}}
		d.same(decodeMount(xdr.NewDecoder(s.bytesOf(granted)), ""))(h)
		var list bytes.Buffer
		first, second, client := d.name(), d.name(), d.name()
		_, err := mount.WriteExports(&list, &mount.Exportnode{ExDir: first, ExGroups: &mount.Groupnode{GrName: client}, ExNext: &mount.Exportnode{ExDir: second}})
		d.same(decodeExports(xdr.NewDecoder(list.Bytes())), err)([]string{first, second})
	})
}

// FuzzReplies gives the same bytes to every decoder.
func FuzzReplies(f *testing.F) {
	f.Add([]byte{})
	f.Add(bytes.Repeat([]byte{0, 0, 0, 1}, 80))
	f.Add(bytes.Repeat([]byte{0xff}, 64))
	f.Add([]byte("\x00\x00\x00\x09::1.78.81\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		in := func() *xdr.Decoder { return xdr.NewDecoder(data) }
		decodeLookup(in())
		decodeCreated(in())
		decodeTarget(in())
		decodeFSStat(in())
		decodeLimits(in())
		decodePort(in())
		decodeHeldLocks(in())
		_, _ = decodeMount(in(), "")
		if data, _ := decodeRead(in(), 8); len(data) > 8 {
			t.Errorf("%d bytes were read into 8", len(data))
		}
		d := in()
		if _, n := decodeWrite(d, 8); d.Err() == nil && n > 8 {
			t.Errorf("%d bytes of 8 were written", n)
		}
		if port := decodeUniversalPort(in()); port > math.MaxUint16 {
			t.Errorf("the port is %d", port)
		}
		if h := decodeConflict(in()); h.End < h.Start {
			t.Errorf("a lock ends before it starts: %+v", h)
		}
		if n := len(decodeExports(in())); n > len(data) {
			t.Errorf("%d exports come from %d bytes", n, len(data))
		}
		for _, plus := range []bool{false, true} {
			d := in()
			for _, entry := range decodeListing(d, plus, 0).entries {
				if d.Err() == nil && (!isPlainName(entry.name) || isDots(entry.name)) {
					t.Errorf("a listing has the name %q", entry.name)
				}
			}
		}
	})
}
