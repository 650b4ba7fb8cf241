package model_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/model"
)

// users is a model.Cluster with no faults.
type users struct {
	model.Cluster
	t         *testing.T
	roots     [model.Nodes]string
	processes [model.Nodes]map[uint32]*lab.Process // by uid
}

// enter starts a process for each user. They stay outside the mount, and so outlive it.
func (c *users) enter(node int, ns *lab.Namespace, root string) {
	c.roots[node], c.processes[node] = root, map[uint32]*lab.Process{}
	for _, u := range model.Users {
		var groups []int
		for _, gid := range u.Groups {
			groups = append(groups, int(gid))
		}
		c.processes[node][u.UID] = ns.In("/").As(int(u.UID), int(u.GID), groups...).Process(c.t)
	}
}

func (c *users) Do(r model.Request) model.Result {
	result, err := perform.Call(c.processes[r.Node][r.User.UID], order{c.roots[r.Node], r})
	if err != nil {
		c.t.Errorf("%s %s: %v", r.Op, r.Path, err)
	}
	return result
}

type order struct {
	Root string
	model.Request
}

// perform makes a request's system calls.
var perform = lab.NewFunc(func(o order) (result model.Result, err error) {
	syscall.Umask(0)
	p, to := filepath.Join(o.Root, o.Path), filepath.Join(o.Root, o.To)
	switch o.Op {
	case model.Create, model.Open, model.OpenOrCreate:
		result, err = useOpenFile(p, o.Request)
	case model.Mkdir:
		err = unix.Mkdir(p, o.Mode)
	case model.Symlink:
		err = unix.Symlink(o.Tag, p)
	case model.Link:
		err = unix.Linkat(unix.AT_FDCWD, p, unix.AT_FDCWD, to, 0)
	case model.Rename:
		err = unix.Rename(p, to)
	case model.Unlink:
		err = unix.Unlink(p)
	case model.Rmdir:
		err = unix.Rmdir(p)
	case model.Chmod:
		err = unix.Chmod(p, o.Mode)
	case model.Chown:
		err = unix.Lchown(p, int(int32(o.UID)), int(int32(o.GID)))
	case model.Stat:
		var stat unix.Stat_t
		err = unix.Lstat(p, &stat)
		result.Attr = shown(&stat, err)
	case model.List:
		result.Names, err = list(p)
	default:
		err = errors.ErrUnsupported
	}
	if errors.As(err, &result.Errno) {
		return result, nil
	}
	return result, err
})

func shown(stat *unix.Stat_t, err error) *model.Attr {
	if err != nil {
		return nil
	}
	return model.NewAttr(stat.Ino, stat.Uid, stat.Gid, stat.Mode)
}

func useOpenFile(p string, r model.Request) (result model.Result, _ error) {
	fd, err := unix.Open(p, r.Flags(), r.Mode)
	if err != nil {
		return result, err
	}
	var stat unix.Stat_t
	result.Attr = shown(&stat, unix.Fstat(fd, &stat))
	if r.Op == model.Create {
		_, err := unix.Write(fd, []byte(r.Tag))
		result.Moved = err == nil
	} else if !r.Write {
		content := make([]byte, 64)
		n, err := unix.Read(fd, content)
		result.Content, result.Moved = string(content[:max(n, 0)]), err == nil
	}
	time.Sleep(r.Hold)
	result.Moved = unix.Close(fd) == nil && result.Moved
	return result, nil
}

func list(p string) ([]string, error) {
	dir, err := os.Open(p)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	return names, err
}
