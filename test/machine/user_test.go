package machine

import (
	"os"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestHerFilesShowAsHers(t *testing.T) {
	t.Parallel()
	server := lab.StartGanesha(t, lab.GaneshaConfig{})
	const nobody, hers = "65534:65534", "4301:4301"
	for name, c := range map[string]struct {
		export, options string
		owner, mode     string // of the directory and its file, on the server
		madeAs          string // the server's owner of her new file
		stores          bool   // the volume gets stored owners, and root's files show as hers
	}{
		"all_squash":           {lab.AllSquash, "vers=4.1", nobody, "700", nobody, false},
		"all_squash, emulated": {lab.AllSquash, "ownership=emulated", nobody, "700", nobody, true},
		"her home":             {lab.RootSquash, "vers=4.1", hers, "700", hers, false},
		"her home, on NFSv3":   {lab.RootSquash, "vers=3", hers, "755", hers, false},
		"her home, emulated":   {lab.RootSquash, "ownership=emulated,serverUID=4301,serverGID=4301", hers, "700", hers, true},
		"no squashing":         {lab.NoSquash, "defaults", hers, "700", hers, false},
		"another id there":     {lab.RootSquash, "uidMap=4301:1026:1+0:0:1,gidMap=4301:100:1", "1026:100", "700", "1026:100", false},
		"a share open to all":  {lab.RootSquash, "vers=4.2", hers, "1777", hers, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, source := server.Path(c.export, name), "'"+server.Source(c.export+"/"+name)+"'"
			lab.Run(t, "sh", "-ec", `mkdir -m $2 "$0"; echo old >"$0/old"; chown -R $1 "$0"; touch "$0/roots"`, dir, c.owner, c.mode)
			alice := newMachine(t).Alice()
			alice.Sh(t, "fusenfs mount --background -o "+c.options+" "+source+" nas")
			alice.Expect(t, `cd nas; echo more >>old; mkdir dir; echo new >dir/new; chmod 640 dir/new; cp -p old copy; stat -c %U:%G . old dir dir/new copy | uniq`, "alice:alice")
			alice.Expect(t, "cd nas; mv copy moved; exec 3<moved; rm moved; cat <&3", "old\nmore")
			alice.Expect(t, "stat -c %U nas/roots", map[bool]string{false: "root", true: "alice"}[c.stores])
			if _, err := os.Stat(dir + "/.fusenfs"); (err == nil) != c.stores {
				t.Errorf("looking for .fusenfs gave %v, want it: %t", err, c.stores)
			}
			alice.ExpectFailure(t, "chown bob nas/dir/new", "not permitted")
			alice.Sh(t, "fusermount3 -u nas")
			if got := lab.Run(t, "sh", "-ec", `cd "$0"; cat old; stat -c %u:%g dir/new`, dir); got != "old\nmore\n"+c.madeAs {
				t.Errorf("the server has %q, want her line and the owner %s", got, c.madeAs)
			}
		})
	}
}

func TestHerMountMisleadsNoOther(t *testing.T) {
	t.Parallel()
	source, machine := lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), newMachine(t)
	machine.Sh(t, `fusenfs mount --background "$1" /mnt; cd /mnt; touch roots; install -o bob -g bob -m 600 /dev/null bobs; cd /; umount /mnt`, source)
	alice := machine.Alice()
	alice.Sh(t, `fusenfs mount --background "$1" nas; cd nas; touch hers; chgrp shared hers; chown alice:alice roots; chmod 600 roots`, source)
	alice.Expect(t, "cd nas; stat -c %U:%G roots bobs hers", "alice:alice\nbob:bob\nalice:shared")
	alice.ExpectFailure(t, "cat nas/bobs", "Permission denied")
	machine.Sh(t, `fusenfs mount --background "$1" /mnt`, source)
	machine.Expect(t, "cd /mnt; stat -c '%U:%G %a' roots hers", "root:root 600\nalice:shared 644")
}

// The export squashes root, so a top directory of root's is closed both to the server identity and to its owner.
func TestAClosedTopIsNotTakenForOneWithNoStoredOwners(t *testing.T) {
	t.Parallel()
	server := lab.StartGanesha(t, lab.GaneshaConfig{})
	for name, c := range map[string]struct {
		stored      bool
		owner, mode string // of the top, on the server
		refusal     string
	}{
		"closed":                {true, "0:0", "700", "cannot tell whether"},
		"her group's":           {true, "0:4301", "770", "cannot keep owners"},
		"her group's, no store": {false, "0:4301", "770", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, source := server.Path(lab.RootSquash, name), server.Source(lab.RootSquash+"/"+name)
			lab.Run(t, "install", "-d", "-m", "777", dir+" at first")
			machine := newMachine(t)
			if c.stored {
				machine.Sh(t, `fusenfs mount --background "$1" /mnt; install -o bob -m 644 /dev/null /mnt/bobs; umount /mnt`, source+" at first")
				awaitNoServer(t, source+" at first")
			}
			// It is a copy that is closed, since the server would go by the mode that it has cached.
			lab.Run(t, "sh", "-ec", `cp -a "$0 at first" "$0"; chown $1 "$0"; chmod $2 "$0"`, dir, c.owner, c.mode)
			alice, mount := machine.Alice(), `fusenfs mount --background "`+source+`" nas`
			if c.refusal != "" {
				expectStatus(t, alice, mount, 1, c.refusal)
				mount += " -o ownership=native"
			}
			alice.Expect(t, mount+" 2>log; stat -c %a nas; fusermount3 -u nas", c.mode)
		})
	}
}

func TestOthersAreLetInOnlyIfSheAsks(t *testing.T) {
	t.Parallel()
	source, machine := lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), newMachine(t)
	alice, bob := machine.Alice(), machine.Bob().In("/home/alice")
	alice.Sh(t, `fusenfs mount --background "$1" nas; echo open >nas/open; install -m 600 nas/open nas/closed`, source)
	bob.ExpectFailure(t, "cat nas/open", "Permission denied")
	alice.Sh(t, "fusermount3 -u nas")

	alice.ExpectFailure(t, "fusenfs mount --background -o allow_other "+source+" nas", "user_allow_other")
	machine.Sh(t, "echo user_allow_other >/etc/fuse.conf")
	alice.Sh(t, `fusenfs mount --background -o allow_other,ro,noexec "$1" nas`, source)
	bob.Expect(t, "cat nas/open; findmnt -no VFS-OPTIONS nas", "open\nro,nosuid,nodev,noexec,relatime")
	bob.ExpectFailure(t, "cat nas/closed", "Permission denied")
}

func TestAPathStaysText(t *testing.T) {
	t.Parallel()
	const name = `a b\,ro,c\`
	server, alice := lab.StartGanesha(t, lab.GaneshaConfig{}), newMachine(t).Alice()
	lab.Run(t, "install", "-d", "-m", "777", server.Path(lab.NoSquash, name))
	source := server.Source(lab.NoSquash + "/" + name)
	got := alice.Sh(t, `mkdir ./-o; fusenfs mount --background -- "$1" -o 2>log; touch ./-o/file; findmnt -no SOURCE ./-o`, source)
	if got != source {
		t.Errorf("the mount table has the source %q, want %q", got, source)
	}
}

func TestSignalsToHerMount(t *testing.T) {
	t.Parallel()
	source, machine := lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), newMachine(t)
	alice := machine.Alice()
	alice.Sh(t, `fusenfs mount --background "$1" nas; echo kept >nas/file`, source)
	alice.Sh(t, `kill -KILL "$1"`, serverOf(t, source))
	awaitNoServer(t, source)
	alice.ExpectFailure(t, "cat nas/file", "not connected")

	alice.Sh(t, `fusenfs mount --background "$1" nas`, source)
	alice.Expect(t, "cat nas/file", "kept")
	alice.Sh(t, `kill -TERM "$1"`, serverOf(t, source))
	awaitNoServer(t, source)
	if machine.Mounted("/home/alice/nas") {
		t.Error("a mount is left after SIGTERM")
	}
}

func TestHerMountOutlivesItsProcessInAHolder(t *testing.T) {
	t.Parallel()
	source, alice := lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), newMachine(t).Alice()
	alice.StartFusenfs(t, "hold", "--socket", "holder").Await(func() bool { _, err := alice.Try("test -S holder"); return err == nil })
	alice.Sh(t, `fusenfs mount --background --holder holder "$1" nas`, source)
	file := alice.Process(t).Open(t, "nas/file", os.O_WRONLY|os.O_CREATE)
	lab.Check(t, file.WriteAt([]byte("before "), 0))
	alice.Sh(t, `kill -KILL "$2"; fusenfs mount --background --holder holder "$1" nas`, source, serverOf(t, source))
	lab.Check(t, file.WriteAt([]byte("after"), 7))
	lab.Check(t, file.Close())
	alice.Expect(t, "stat -c %U nas; cat nas/file", "alice\nbefore after")
}

func TestRefusalsSayWhatToChange(t *testing.T) {
	t.Parallel()
	source, machine := lab.StartBuiltin(t, lab.BuiltinConfig{}).Source("/"), newMachine(t)
	alice, mount := machine.Alice(), "/usr/bin/fusenfs mount --background "+source
	expectStatus(t, alice, mount+" /usr", 1, "no write access to mountpoint")
	expectStatus(t, alice, "PATH=/absent "+mount+" nas", 1, "install the package fuse3")
	expectStatus(t, alice, "setpriv --no-new-privs "+mount+" nas", 1, "check that it is setuid root")
	expectStatus(t, alice, mount+` -o 'context="u:r:t:s0:c1,c2"' nas`, 1, `remove context="u:r:t:s0:c1,c2", or mount as root`)
	machine.Sh(t, "mknod -m 600 /mnt/fuse c 10 229; mount --bind /mnt/fuse /dev/fuse")
	expectStatus(t, alice, mount+" nas", 1, "chmod 666 /dev/fuse")
}
