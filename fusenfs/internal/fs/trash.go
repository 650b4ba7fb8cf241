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

	// A mount with hidden files touches its directory this often. One left alone for
	// trashAbandoned belongs to a mount that crashed.
	trashHeartbeat = 10 * time.Minute
	trashAbandoned = 24 * time.Hour
)

// trash is this mount's directory of hidden files, .fusenfs/unlinked/NAME.
type trash struct {
	name      string
	directory atomic.Pointer[nfs.Handle] // nil until needed
}

func trashName(clientName string) string {
	sum := sha256.Sum256([]byte(clientName))
	return hex.EncodeToString(sum[:12])
}

func (c call) trashDirectory() (nfs.Handle, error) {
	fs := c.fs
	if directory := fs.trash.directory.Load(); directory != nil {
		return *directory, nil
	}
	ctx := c.context()
	directory, err := metadir.Ensure(ctx, fs.client, fs.root.handle())
	if err == nil {
		directory, err = metadir.EnsureDirectory(ctx, fs.client, directory.Handle, trashParent)
	}
	if err == nil {
		directory, err = metadir.EnsureDirectory(ctx, fs.client, directory.Handle, fs.trash.name)
	}
	mode := uint32(privateTrash)
	if fs.owners == nil {
		mode = sharedTrash
	}
	if err == nil {
		_, err = fs.client.SetAttr(ctx, nfs.File{Handle: directory.Handle}, nfs.SetAttr{Mode: &mode})
	}
	if err != nil {
		return "", err
	}
	fs.trash.directory.Store(&directory.Handle)
	return directory.Handle, nil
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
		directory, err := fs.background(ctx).trashDirectory()
		if err == nil {
			touch := &nfs.SetTime{Now: true}
			_, err = fs.client.SetAttr(ctx, nfs.File{Handle: directory}, nfs.SetAttr{Atime: touch, Mtime: touch})
		}
		if err != nil {
			fs.log.Debug("could not touch the directory of unlinked files", "error", err)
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
		err = fs.eachEntry(ctx, parent.Handle, func(directory nfs.DirEntry) error {
			own := directory.Name == fs.trash.name
			if own && !ownToo || !own && time.Since(directory.Attr.Mtime.Std()) < trashAbandoned {
				return nil
			}
			return fs.removeTrashDirectory(ctx, parent.Handle, directory)
		})
	}
	if err != nil && !errors.Is(err, nfs.ErrNoEnt) {
		fs.log.Debug("could not clear the leftovers of unlinked files", "error", err)
	}
}

func (fs *FS) removeTrashDirectory(ctx context.Context, parent nfs.Handle, directory nfs.DirEntry) error {
	err := fs.eachEntry(ctx, directory.Handle, func(leftover nfs.DirEntry) error {
		lostName := fs.background(ctx).losingName(victim{entry: leftover.Entry})
		_, err := fs.client.Remove(ctx, directory.Handle, leftover.Name)
		if err == nil {
			lostName(false)
		}
		return err
	})
	if err == nil {
		_, err = fs.client.RemoveDir(ctx, parent, directory.Name)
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
