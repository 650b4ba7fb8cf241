package model

import (
	"slices"
	"syscall"
	"testing"
	"time"
)

var root, alice, bob = Users[0], Users[1], Users[2]

// story builds a history in which each call follows the last, unless it is said to overlap.
type story struct {
	calls []*Call
	now   time.Duration
}

func (s *story) add(node int, user User, op Op, p string) *Call {
	c := &Call{Request: Request{Node: node, User: user, Op: op, Path: p}, Start: s.now + 1, End: s.now + time.Millisecond}
	s.calls, s.now = append(s.calls, c), c.End
	return c
}

func (s *story) expire() { s.now += CacheTime + time.Second }

// overlap has the last call start with the one before it.
func (s *story) overlap() { s.calls[len(s.calls)-1].Start = s.calls[len(s.calls)-2].Start + 1 }

// create gives every file the same inode number, as a server that reuses them may.
func (s *story) create(user User, p string, mode uint32) *Call {
	c := s.add(0, user, Create, p)
	c.Mode, c.Tag, c.Moved = mode, s.now.String(), true
	return c.showing(Owner{user.UID, user.GID, mode})
}

func (c *Call) showing(o Owner) *Call {
	c.Attr = &Attr{o, syscall.S_IFREG, 7}
	return c
}

func (s *story) chmod(p string, mode uint32) *Call {
	c := s.add(0, root, Chmod, p)
	c.Mode = mode
	return c
}

func (s *story) chown(node int, p string, uid, gid uint32) {
	s.add(node, root, Chown, p).Owner = Owner{UID: uid, GID: gid}
}

func TestCheck(t *testing.T) {
	private, public := Owner{alice.UID, alice.GID, 0o600}, Owner{alice.UID, alice.GID, 0o644}
	for _, c := range []struct {
		name   string
		broken []int
		tell   func(*story)
	}{
		{"a new file shows as root's", []int{1}, func(s *story) {
			s.create(alice, "a", 0o600)
			s.add(1, root, Stat, "a").showing(Owner{Mode: 0o600})
			s.overlap()
		}},
		{"an earlier fsGroup opens a new file", []int{1}, func(s *story) {
			s.add(0, root, ApplyGroup, "").GID = FirstGroup
			s.expire()
			s.create(alice, "a", 0o600).Attr.GID = FirstGroup
			s.add(1, bob, Open, "a")
		}},
		{"a later fsGroup opens a file, after a while", []int{2}, func(s *story) {
			s.create(alice, "a", 0o600)
			s.add(0, root, ApplyGroup, "").GID = FirstGroup
			s.add(1, bob, Open, "a").Errno = syscall.EACCES
			s.add(2, bob, Open, "a")
			s.expire()
			s.expire()
			s.add(1, bob, Open, "a").Errno = syscall.EACCES
		}},
		{"a create on a full share leaves its file", []int{2}, func(s *story) {
			c := s.create(alice, "a", 0o600)
			c.Result, c.Full = Result{Errno: syscall.ENOSPC}, true
			s.expire()
			s.add(1, root, Stat, "a").showing(private)
		}},
		{"an unlink finds the share full", []int{1}, func(s *story) {
			c := s.add(0, root, Unlink, "outside/p0")
			c.Errno, c.Full = syscall.ENOSPC, true
		}},
		{"a stat lags, and then for too long", []int{2}, func(s *story) {
			s.create(alice, "a", 0o644)
			s.chmod("a", 0o600)
			s.add(1, root, Stat, "a").showing(public)
			s.expire()
			s.add(1, root, Stat, "a").showing(public)
		}},
		{"a new mount lags", []int{2}, func(s *story) {
			s.create(alice, "a", 0o644)
			s.chmod("a", 0o600)
			s.add(1, root, mounted, "")
			s.add(1, root, Stat, "a").showing(public)
		}},
		{"a chown undoes another node's chgrp", []int{2}, func(s *story) {
			s.chown(0, "outside/p0", alice.UID, Keep)
			s.chown(1, "outside/p0", Keep, bob.GID)
			s.overlap()
			s.expire()
			s.add(2, root, Stat, "outside/p0").showing(Owner{alice.UID, 0, 0o644})
		}},
		{"a race goes either way, but only once", []int{2}, func(s *story) {
			s.create(alice, "a", 0o666)
			s.chmod("a", 0o644)
			s.chmod("a", 0o600)
			s.overlap()
			s.add(1, root, Open, "a").showing(public)
			s.expire()
			s.add(2, root, Open, "a").showing(private)
		}},
		{"a chmod that was cut short may not have happened", nil, func(s *story) {
			s.create(alice, "a", 0o644)
			c := s.chmod("a", 0o600)
			c.Errno, c.Cut = syscall.ENOTCONN, true
			s.add(1, bob, Open, "a").showing(public)
		}},
		{"an open overlaps a chmod, and then follows it", []int{3}, func(s *story) {
			s.create(alice, "a", 0o644)
			s.chmod("a", 0o600)
			s.add(1, bob, Open, "a")
			s.overlap()
			s.add(1, bob, Open, "a")
		}},
		{"a file that was put aside refuses an open, which it may only while it is open there", []int{3}, func(s *story) {
			s.create(alice, "a", 0o600)
			s.add(0, root, Rename, "a").To = "b"
			s.add(1, alice, Open, "b").showing(private)
			s.add(1, bob, Open, "a").Errno = syscall.EACCES
			s.overlap()
			s.add(1, bob, Open, "a").Errno = syscall.EACCES
		}},
		{"an open reads a file that was put aside", []int{3}, func(s *story) {
			old := s.create(alice, "a", 0o644)
			s.add(0, root, Rename, "a").To = "b"
			s.create(alice, "a", 0o644)
			s.add(1, bob, Open, "a").Result = Result{Content: old.Tag, Moved: true}
		}},
		{"a user removes another's file from a sticky directory", []int{3}, func(s *story) {
			s.add(0, root, Mkdir, sticky).Mode = 0o1777
			s.create(alice, "sticky/a", 0o600)
			s.add(0, alice, Unlink, "sticky/a")
			s.create(bob, "sticky/a", 0o600)
			s.add(1, alice, Unlink, "sticky/a")
		}},
		{"an open of a name that always exists is stale", []int{3}, func(s *story) {
			s.create(alice, "a", 0o644)
			s.create(alice, "b", 0o644)
			s.add(0, root, Rename, "b").To = "a"
			s.add(1, bob, Open, "a").Errno = syscall.ESTALE
			s.overlap()
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			var s story
			c.tell(&s)
			var broken []int
			for _, v := range Check(s.calls) {
				if broken = append(broken, v.Rule); v.Call != s.calls[len(s.calls)-1] {
					t.Errorf("only the last call may be wrong, but %v", v)
				}
			}
			if !slices.Equal(broken, c.broken) {
				t.Errorf("the broken rules are %v, want %v", broken, c.broken)
			}
		})
	}
}
