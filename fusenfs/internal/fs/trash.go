package fs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"sync/atomic"
	"time"

	"fusenfs.io/csi/fusenfs/metadir"
	"fusenfs.io/csi/fusenfs/nfs"
)

const (
	trashParent = "unlinked"
	// With native ownership callers of any id move files in, but none may list them.
	privateTrash, sharedTrash = 0o700, 0o733

	// A mount with hidden files touches its folder this often. One left alone for
	// trashAbandoned belongs to a mount that crashed.
	trashHeartbeat = 10 * time.Minute
	trashAbandoned = 24 * time.Hour
)

// trash is this mount's folder of hidden files, .fusenfs/unlinked/NAME.
type trash struct {
	name   string
	folder atomic.Pointer[nfs.Handle] // nil until needed
}

func trashName(clientName string) string {
	sum := sha256.Sum256([]byte(clientName))
	return hex.EncodeToString(sum[:12])
}

func (c call) trashFolder() (nfs.Handle, error) {
	fs := c.fs
	if folder := fs.trash.folder.Load(); folder != nil {
		return *folder, nil
	}
	ctx := c.context()
	folder, err := metadir.Ensure(ctx, fs.client, fs.root.handle())
	if err == nil {
		folder, err = metadir.EnsureFolder(ctx, fs.client, folder.Handle, trashParent)
	}
	if err == nil {
		folder, err = metadir.EnsureFolder(ctx, fs.client, folder.Handle, fs.trash.name)
	}
	mode := uint32(privateTrash)
	if fs.owners == nil {
		mode = sharedTrash
	}
	if err == nil {
		_, err = fs.client.SetAttr(ctx, nfs.File{Handle: folder.Handle}, nfs.SetAttr{Mode: &mode})
	}
	if err != nil {
		return "", err
	}
	fs.trash.folder.Store(&folder.Handle)
	return folder.Handle, nil
}

// keepTrash shows other nodes that this mount's hidden files are still in use.
func (fs *FS) keepTrash(ctx context.Context) {
	for _, f := range fs.opens.allFiles() {
		f.node.mu.Lock()
		hidden := f.hidden != nil
		f.node.mu.Unlock()
		if !hidden {
			continue
		}
		folder, err := fs.background(ctx).trashFolder()
		if err == nil {
			touch := &nfs.SetTime{Now: true}
			_, err = fs.client.SetAttr(ctx, nfs.File{Handle: folder}, nfs.SetAttr{Atime: touch, Mtime: touch})
		}
		if err != nil {
			fs.log.Debug("could not touch the folder of unlinked files", "error", err)
		}
		return
	}
}

// sweepTrash clears what crashed mounts left. If ownToo, this mount has no hidden files.
func (fs *FS) sweepTrash(ctx context.Context, ownToo bool) {
	if fs.options.ReadOnly {
		return
	}
	parent, err := fs.client.Lookup(ctx, fs.root.handle(), metadir.Name)
	if err == nil {
		parent, err = fs.client.Lookup(ctx, parent.Handle, trashParent)
	}
	if err == nil {
		err = fs.eachEntry(ctx, parent.Handle, func(folder nfs.DirEntry) error {
			own := folder.Name == fs.trash.name
			if own && !ownToo || !own && time.Since(folder.Attr.Mtime.Std()) < trashAbandoned {
				return nil
			}
			return fs.removeTrashFolder(ctx, parent.Handle, folder)
		})
	}
	if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		fs.log.Debug("could not clear the leftovers of unlinked files", "error", err)
	}
}

func (fs *FS) removeTrashFolder(ctx context.Context, parent nfs.Handle, folder nfs.DirEntry) error {
	err := fs.eachEntry(ctx, folder.Handle, func(leftover nfs.DirEntry) error {
		lostName := fs.background(ctx).losingName(victim{entry: leftover.Entry})
		_, err := fs.client.Remove(ctx, folder.Handle, leftover.Name)
		if err == nil {
			lostName(false)
		}
		return err
	})
	if err == nil {
		_, err = fs.client.RemoveDir(ctx, parent, folder.Name)
	}
	return err
}

func (fs *FS) eachEntry(ctx context.Context, dir nfs.Handle, visit func(nfs.DirEntry) error) error {
	for page := (nfs.DirPage{}); !page.EOF; {
		var err error
		if page, err = fs.client.ReadDir(ctx, dir, page.Next); err != nil {
			return err
		}
		for _, entry := range page.Entries {
			if err := visit(entry); err != nil {
				return err
			}
		}
	}
	return nil
}
