package client

import (
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/test/lab"
)

// as returns the same client, acting as a user whose group has the same number.
func (m *mount) as(uid uint32, groups ...uint32) *mount {
	user := *m
	user.ctx = auth.WithCred(m.ctx, auth.Cred{UID: uid, GID: uid, Groups: groups})
	return &user
}

func (m *mount) setAttr(h nfs.Handle, set nfs.SetAttr) error {
	_, err := m.SetAttr(m.ctx, nfs.File{Handle: h}, set)
	return err
}

func testCredentials(t *testing.T, s site) {
	m := s.dial(t)
	dir := m.make("staff", nfs.Object{Type: nfs.Directory, Set: nfs.SetAttr{Mode: new(uint32(0o770))}})
	_, err := m.SetAttr(m.ctx, nfs.File{Handle: dir.Handle}, nfs.SetAttr{GID: new(uint32(50))})
	lab.Check(t, err)
	_, err = m.Create(auth.WithCred(m.ctx, auth.Cred{UID: 7, GID: 8}), dir.Handle, "file", nfs.SetAttr{Mode: new(uint32(0o600))})
	lab.ExpectError(t, "a stranger's Create", err, nfs.ErrAccess)
	created, err := m.Create(auth.WithCred(m.ctx, auth.Cred{UID: 7, GID: 8, Groups: []uint32{9, 50}}), dir.Handle, "file", nfs.SetAttr{Mode: new(uint32(0o600))})
	lab.Check(t, err)
	expect(t, "the owner and group", [2]uint32{created.Attr.UID, created.Attr.GID}, [2]uint32{7, 8})
}

func testPermissions(t *testing.T, s site) {
	m := s.dial(t)
	owner, stranger := m.as(7, 50), m.as(8)
	f := nfs.File{Handle: owner.create("file").Handle}
	lab.Check(t, owner.setAttr(f.Handle, nfs.SetAttr{Mode: new(uint32(0))}))
	lab.Check(t, owner.write(f, "mine"))
	owner.expectContents(f, "mine")
	lab.ExpectError(t, "a stranger's write", stranger.write(f, "ours"), nfs.ErrAccess)
	_, _, err := stranger.Read(stranger.ctx, f, 0, make([]byte, 1))
	lab.ExpectError(t, "a stranger's read", err, nfs.ErrAccess)
	lab.ExpectError(t, "a stranger's truncate", stranger.setAttr(f.Handle, nfs.SetAttr{Size: new(uint64(0))}), nfs.ErrAccess)
	lab.ExpectError(t, "a stranger's chmod", stranger.setAttr(f.Handle, nfs.SetAttr{Mode: new(uint32(0o777))}), nfs.ErrPerm)
	lab.ExpectError(t, "giving the file away", owner.setAttr(f.Handle, nfs.SetAttr{UID: new(uint32(8))}), nfs.ErrPerm)
	lab.ExpectError(t, "a chgrp to a foreign group", owner.setAttr(f.Handle, nfs.SetAttr{GID: new(uint32(51))}), nfs.ErrPerm)
	lab.Check(t, owner.setAttr(f.Handle, nfs.SetAttr{GID: new(uint32(50))}))

	lab.Check(t, m.setAttr(f.Handle, nfs.SetAttr{Mode: new(uint32(0o6755))}))
	lab.Check(t, m.setAttr(f.Handle, nfs.SetAttr{UID: new(uint32(8))}))
	expect(t, "the mode after a chown", m.lookup("file").Attr.Mode, 0o755)

	lab.Check(t, m.setAttr(m.root, nfs.SetAttr{Mode: new(uint32(0o700))}))
	_, err = stranger.Lookup(stranger.ctx, m.root, "file")
	lab.ExpectError(t, "a stranger's lookup", err, nfs.ErrAccess)
	_, err = stranger.ReadDir(stranger.ctx, m.root, nfs.Cursor{})
	lab.ExpectError(t, "a stranger's listing", err, nfs.ErrAccess)
}

// testSharedDirectories is about the sticky and setgid bits.
func testSharedDirectories(t *testing.T, s site) {
	m := s.dial(t)
	owner, stranger := m.as(7), m.as(8)
	lab.Check(t, m.setAttr(m.root, nfs.SetAttr{GID: new(uint32(50))}))
	lab.Check(t, m.setAttr(m.root, nfs.SetAttr{Mode: new(uint32(0o3777))}))
	owner.create("file")
	stranger.create("theirs")
	expect(t, "a new file's group", m.lookup("file").Attr.GID, 50)
	expect(t, "a new directory's group", owner.make("dir", directory).Attr.GID, 50)

	_, err := stranger.Remove(stranger.ctx, m.root, "file")
	lab.ExpectError(t, "removing another's file", err, nfs.ErrPerm, nfs.ErrAccess)
	_, _, err = stranger.Rename(stranger.ctx, m.root, "file", m.root, "taken")
	lab.ExpectError(t, "renaming another's file", err, nfs.ErrPerm, nfs.ErrAccess)
	_, _, err = stranger.Rename(stranger.ctx, m.root, "theirs", m.root, "file")
	lab.ExpectError(t, "replacing another's file", err, nfs.ErrPerm, nfs.ErrAccess)
	_, err = owner.Remove(owner.ctx, m.root, "file")
	lab.Check(t, err)
}
