package posix_test

import (
	"os"
	"testing"

	"fusenfs.io/csi/test/lab"
)

const (
	denied       = "Permission denied"
	notPermitted = "Operation not permitted"
)

func TestPermissions(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, `echo text >file; chown 1000:50 file; chmod 640 file
			install -d -o 1000 -g 50 -m 730 dir; install -d -o 1000 -m 0 shut; install -o 1000 -m 0 file shut/file`)
		m.Remount()
		owner, member, stranger := m.As(1000, 1000, 60), m.As(1001, 1001, 7, 50), m.As(1002, 1002, 7)

		member.Expect(t, "cat file; touch dir/new; stat -c %u:%g dir/new", "text\n1001:1001")
		member.ExpectFailure(t, "echo >>file", denied)
		member.ExpectFailure(t, "ls dir", denied)
		member.ExpectFailure(t, "chmod 666 file", notPermitted)
		member.ExpectFailure(t, "touch -h -d @1 file", notPermitted)
		stranger.ExpectFailure(t, "cat file", denied)
		stranger.ExpectFailure(t, "stat dir/new", denied)
		owner.ExpectFailure(t, "chown 1001 file", notPermitted)
		owner.ExpectFailure(t, "chgrp 7 file", notPermitted)
		owner.ExpectFailure(t, "ls shut", denied)
		owner.Expect(t, "chgrp 60 file; stat -c %g file", "60")
		member.ExpectFailure(t, "cat file", denied)
		m.Expect(t, "echo more >>shut/file; mv shut/file shut/moved; cat shut/moved", "text\nmore")
	})
}

// With native ownership this is up to the server.
func TestOpenFileOutlastsItsPermissions(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, "install -d -o 1000 home")
		user := m.As(1000, 1000).In(m.Path("home"))
		user.Sh(t, "umask 222; echo object >git") // as git makes its objects
		f := user.Process(t).Open(t, "file", os.O_RDWR|os.O_CREATE)
		m.Sh(t, "chown 0 home/file; chmod 0 home/file")
		lab.Check(t, f.Write([]byte("still mine")))
		lab.Check(t, f.Truncate(5))
		lab.Check(t, f.Close())
		v.mount().Expect(t, "cd home; cat git file; stat -c ' %a' git", "object\nstill 444")
	})
}

func TestSetgidDirectory(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, "install -d -g 50 -m 2777 shared")
		m.As(1000, 1000).Sh(t, "cd shared; mkdir dir; touch file dir/deep; ln -s file link; mkfifo fifo")
		v.mount().Expect(t, "cd shared; stat -c '%n %u:%g %a' dir dir/deep file link fifo",
			"dir 1000:50 2755\ndir/deep 1000:50 644\nfile 1000:50 644\nlink 1000:50 777\nfifo 1000:50 644")
		// Only a member of a file's group may make it setgid.
		m.As(1000, 1000).Expect(t, "chmod 2755 shared/file; stat -c %a shared/file", "755")
		m.As(1000, 1000, 50).Expect(t, "chmod 2755 shared/file; stat -c %a shared/file", "2755")
	})
}

func TestStickyDirectory(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		m.Sh(t, "install -d -o 1002 -m 1777 tmp")
		m.As(1000, 1000).Sh(t, "umask 0; touch tmp/a tmp/b tmp/c")
		m.Remount()
		other := m.As(1001, 1000)
		other.ExpectFailure(t, "rm tmp/a", notPermitted)
		other.ExpectFailure(t, "mv tmp/a tmp/taken", notPermitted)
		other.ExpectFailure(t, "touch tmp/mine; mv tmp/mine tmp/a", notPermitted)
		m.As(1000, 1000).Sh(t, "rm tmp/a")
		m.As(1002, 1002).Sh(t, "rm tmp/b")
		m.Expect(t, "rm tmp/c; ls tmp", "mine")
	})
}

func TestSetuidIsCleared(t *testing.T) {
	on(t, bothOwnerships, func(t *testing.T, v volume) {
		m := v.mount()
		user := m.As(1001, 1001)
		for _, c := range []struct {
			who          lab.User
			change, want string
		}{
			{user, "echo x >>file", "777"},
			{user, "truncate -s 1 file", "777"},
			{user, ": >file", "777"},
			{user, "cat file", "6777"},
			{m.User, "chown 5 file", "777"},
			{m.User, "chgrp 5 file", "777"},
		} {
			m.Sh(t, "echo text >file; chown 1000:1000 file; chmod 6777 file")
			c.who.Sh(t, c.change)
			here := m.Sh(t, "stat -c %a file")
			m.Remount()
			if stored := m.Sh(t, "stat -c %a file"); here != c.want || stored != c.want {
				t.Errorf("after %q as uid %d the mode is %s, and %s after a remount; want %s", c.change, c.who.UID, here, stored, c.want)
			}
		}
		m.Expect(t, "mkdir -m 2755 dir; chown 5:5 dir; stat -c %a dir", "2755")
		m.Sh(t, "install -m 4755 /usr/bin/id id")
		user.Expect(t, "./id -u", "1001") // the mount is nosuid
	})
}
