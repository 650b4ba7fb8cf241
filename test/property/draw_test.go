package property_test

import (
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

var (
	names = rapid.SampledFrom([]string{"a", "b", "c", "d"})
	ids   = rapid.SampledFrom([]int{-1, 0, 50, 1000, 1001})
	modes = rapid.OneOf(
		rapid.SampledFrom([]uint32{0o777, 0o755, 0o666, 0o770, 0o700, 0o444, 0o2777, 0o1777, 0o6777}),
		rapid.Uint32Range(0, 0o7777))
	// Sizes and offsets gather around a page and around the largest request.
	sizes = rapid.OneOf(rapid.Int64Range(0, 100), rapid.Int64Range(4000, 9000),
		rapid.Int64Range(0, 300<<10), rapid.Int64Range(1<<20-100, 1<<20+100))
	openFlags = rapid.SampledFrom([]int{
		unix.O_RDWR | unix.O_CREAT, unix.O_RDWR, unix.O_RDONLY, unix.O_RDWR | unix.O_CREAT | unix.O_EXCL,
		unix.O_WRONLY | unix.O_CREAT | unix.O_TRUNC, unix.O_RDWR | unix.O_CREAT | unix.O_APPEND,
		unix.O_RDWR | unix.O_CREAT | unix.O_SYNC,
	})
)

// paths draws from what the local tree holds, so that most calls get past the lookup.
type paths struct{ old, fresh, any *rapid.Generator[string] }

func pathsIn(t *rapid.T, local string) paths {
	directories, all := []string{"."}, []string{"a"}
	err := fs.WalkDir(os.DirFS(local), ".", func(name string, entry fs.DirEntry, err error) error {
		if name != "." {
			all = append(all, name)
			if entry.IsDir() {
				directories = append(directories, name)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	p := paths{old: rapid.SampledFrom(all)}
	p.fresh = rapid.Custom(func(t *rapid.T) string {
		return path.Join(rapid.SampledFrom(directories).Draw(t, "directory"), names.Draw(t, "name"))
	})
	p.any = rapid.OneOf(p.fresh, p.old)
	return p
}

// A call that is listed twice is twice as likely.
var (
	pathCalls = rapid.SampledFrom([]string{
		"mkdir", "rename", "lchown", "chmod", "unlink", "link", "lstat", "readdir", "rmdir", "truncate",
		"utimes", "symlink", "readlink", "mkfifo", "mkdir", "rename",
	})
	fileCalls = rapid.SampledFrom([]string{
		"pwrite", "pread", "pwrite", "ftruncate", "fstat", "fsync", "mmap", "fchmod", "close",
	})
)

func drawPathOperation(t *rapid.T, p paths) operation {
	o := operation{Call: pathCalls.Draw(t, "call")}
	switch o.Call {
	case "mkdir", "mkfifo":
		o.Path, o.Mode = p.fresh.Draw(t, "path"), modes.Draw(t, "mode")
		return o
	case "symlink":
		o.Path, o.Other = p.fresh.Draw(t, "path"), names.Draw(t, "target")
		return o
	case "rename", "link":
		o.Other = p.any.Draw(t, "to")
	case "lchown":
		o.UID, o.GID = ids.Draw(t, "uid"), ids.Draw(t, "gid")
	case "chmod":
		o.Mode = modes.Draw(t, "mode")
	case "truncate", "utimes":
		o.Offset, o.Seed = sizes.Draw(t, "offset"), rapid.Byte().Draw(t, "seed")
	}
	o.Path = p.old.Draw(t, "path")
	return o
}

func drawOpen(t *rapid.T, p paths) operation {
	return operation{Call: "open", Path: p.any.Draw(t, "path"), Flags: openFlags.Draw(t, "flags"), Mode: modes.Draw(t, "mode")}
}

func drawFileOperation(t *rapid.T) operation {
	o := operation{Call: fileCalls.Draw(t, "call")}
	switch o.Call {
	case "pwrite", "pread", "mmap":
		o.Offset, o.Size, o.Seed = sizes.Draw(t, "offset"), 1+sizes.Draw(t, "size"), rapid.Byte().Draw(t, "seed")
	case "ftruncate":
		o.Offset = sizes.Draw(t, "offset")
	case "fchmod":
		o.Mode = modes.Draw(t, "mode")
	}
	return o
}
