package faults_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// These take turns, since the guest has one knfsd.
func TestKnfsd(t *testing.T) {
	t.Parallel()
	t.Run("quota", testKnfsdQuota)
	t.Run("crash", testKnfsdCrash)
}

func testKnfsdQuota(t *testing.T) {
	k := lab.StartKnfsd(t)
	for _, version := range []string{"3", "4.2"} {
		k.SetQuota(t, 4321, 1<<30)
		m := lab.NewNamespace(t).Mount(t, k.Source(k.NewDirectory(t, lab.NoSquash)), "serverUID=4321,vers="+version)
		expectDelayedError(t, m, func() { k.SetQuota(t, 4321, 1024) }, unix.EDQUOT)
	}
}

// One crash serves both versions, because the grace period is long.
func testKnfsdCrash(t *testing.T) {
	servers := []*server{knfsd3.newServer(t, lab.GaneshaConfig{}), knfsd42.newServer(t, lab.GaneshaConfig{})}
	data := lab.Data(2, fileSize)
	var files []lab.File
	for _, s := range servers {
		f := newFile(t, s.mount(""), "file", nil)
		lab.Check(t, f.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
		files = append(files, f)
	}
	// Nothing slow may come between the writes and the crash, or the guest saves them by itself.
	var syncing []*lab.Pending
	for i, s := range servers {
		syncing = append(syncing, s.stallCommit(files[i], data))
	}
	servers[0].crash()
	for _, s := range servers {
		s.expectLost(data)
		s.proxy.Heal()
	}
	for i, s := range servers {
		lab.ExpectError(t, "fsync on v"+s.version, syncing[i].Wait(t), nil)
		lab.ExpectData(t, "the file on v"+s.version, s.stored("file"), data)
		rival := s.mountDirect().Process(t).Open(t, "file", os.O_RDWR)
		lab.ExpectError(t, "a rival's lock on v"+s.version, rival.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0), unix.EAGAIN)
	}
}
