package owners

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/ownership"
	"fusenfs.io/csi/fusenfs/ownership/names"
)

// identity is serverUID and serverGID as the server squashes them.
type identity struct {
	uid, gid            uint32
	userName, groupName uint32 // as in nfs.Attr
}

func identityOf(attr nfs.Attr) identity {
	return identity{attr.UID, attr.GID, attr.UserName, attr.GroupName}
}

// Release 0.1.0 saved no names. In a mount of its making, every name passes for the identity's, as it did then.
func (id identity) isUser(attr nfs.Attr) bool {
	return attr.UID == id.uid && (id.uid != nfs.UnknownID || id.userName == 0 || attr.UserName == id.userName)
}

func (id identity) isGroup(attr nfs.Attr) bool {
	return attr.GID == id.gid && (id.gid != nfs.UnknownID || id.groupName == 0 || attr.GroupName == id.groupName)
}

// probe makes a file and moves it to another directory, since no call asks a server what it
// squashes to or what its handles depend on. The era is zero unless they look permanent.
func (f *directory) probe(ctx context.Context, root nfs.Handle) (id identity, era uint32, err error) {
	id = identityOf(f.header.Attr)
	meta, err := metadir.Directory(ctx, f.client, root, MetaDir)
	if err != nil {
		return id, 0, err
	}
	p := probe{client: f.client, fileType: nfs.Symlink}
	sent := f.clock.Now()
	made, err := p.make(ctx, newProbeName(f.handle))
	if err != nil {
		return id, 0, err
	}
	id = identityOf(made.Attr)
	f.probedAt = made.Attr.Ctime
	f.clock.SawFresh(f.probedAt, f.clock.Answered(sent))
	moved, err := p.move(ctx, made, meta.Handle)
	if err == nil && moved.Handle == made.Handle && builtOnFileID(moved) {
		era = f.era
	}
	return id, era, errors.Join(onlyUnstable(err), p.clear(ctx))
}

// checkIDs examines the server again, since its settings may have changed, or release 0.1.0 may have
// set the store up. That is spared where the probe has shown that handles, which every rename must
// leave alone, are built on the ids.
func (t *Table) checkIDs(ctx context.Context, f *directory) error {
	if t.era != 0 {
		return nil
	}
	_, err := Examine(ctx, f.client, f.handle)
	return onlyUnstable(err)
}

// onlyUnstable drops the errors of a full share, on which a store that exists must still open.
func onlyUnstable(err error) error {
	if errors.Is(err, ErrUnstableIDs) {
		return err
	}
	return nil
}

// Owns says whether the server identity owns the file, and so may change its mode and times.
func (t *Table) Owns(attr nfs.Attr) bool { return t.identity.isUser(attr) }

// RealMode returns the mode that a file with this visible mode has on the server. It keeps the
// file usable by the server identity, and gives others no more than visible does.
func RealMode(fileType nfs.FileType, visible uint32) uint32 {
	// The real group is not the visible one, so anyone may be in either class.
	anyone := visible >> 3 & visible & 0o7
	mode := visible&0o100 | 0o600 | anyone<<3 | anyone
	switch fileType {
	case nfs.Directory:
		return mode | 0o100 | visible&0o1000
	case nfs.Symlink:
		return 0o777
	default:
		return mode
	}
}

// OthersWrite are the bits of a real mode that let in writers other than the server identity.
const OthersWrite = 0o022

// Withheld returns the bits of OthersWrite that a directory lacks on the server, although its
// visible mode would give them. A new claim's root is such a directory: every pod may write
// there, and no other user of the server. Whoever sets a real mode leaves these bits out, or
// else a chown, a "chmod g+s" or a copy would open the directory with nobody having asked.
func Withheld(attr nfs.Attr, visible uint32) uint32 {
	if attr.Type != nfs.Directory {
		return 0
	}
	return RealMode(attr.Type, visible) &^ attr.Mode & OthersWrite
}

// onServer stands in for the stored owner of a file that has none.
func (t *Table) onServer(attr nfs.Attr) names.Owner {
	return names.Owner{Type: attr.Type, Owner: ownership.Owner{
		UID:  clusterID(attr.UID, t.identity.isUser(attr), t.config.UIDMap),
		GID:  clusterID(attr.GID, t.identity.isGroup(attr), t.config.GIDMap),
		Mode: attr.Mode & modeBitsMask,
	}}
}

func clusterID(onServer uint32, isIdentity bool, idMap options.IDMap) uint32 {
	if isIdentity {
		return 0
	}
	if id, ok := idMap.ToCluster(onServer); ok {
		return id
	}
	return nfs.UnknownID
}
