package lab_test

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"fusenfs.io/csi/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var readFile = lab.NewFunc(os.ReadFile)

func TestNamespaceRootIsNotHostRoot(t *testing.T) {
	ns, dir := lab.NewNamespace(t), lab.TempDir(t)
	ns.As(1234, 5678, 7, 8).In(dir).Expect(t, "umask 77; echo secret >file; id -u; id -G", "1234\n5678 7 8")
	if owner := lab.Run(t, "stat", "-c", "%u", dir+"/file"); owner != "101234" {
		t.Errorf("the host sees owner %s", owner)
	}
	if got := readFile.Run(t, ns.In(dir), "file"); string(got) != "secret\n" {
		t.Errorf("namespace root read %q", got)
	}
	if _, err := readFile.Call(ns.As(1, 1).Process(t), dir+"/file"); !errors.Is(err, syscall.EACCES) {
		t.Errorf("another user got %v, want EACCES", err)
	}
	lab.Check(t, os.WriteFile(dir+"/host", nil, 0o600))
	ns.In(dir).ExpectFailure(t, "cat host", "Permission denied")
}

func TestCrashLosesOnlyUnsyncedData(t *testing.T) {
	lab.NewNamespace(t)
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	lab.NewNamespace(t) // neither one's copy of the mount table may pin the disk
	lab.Run(t, "sh", "-ec", `cd "$0"; echo old >file; sync file; echo new 1<>file`, g.Path(lab.NoSquash))
	g.Crash()
	if got := lab.Run(t, "cat", g.Path(lab.NoSquash, "file")); got != "old" {
		t.Errorf("after the crash the file holds %q", got)
	}
}

func TestChangeFSID(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{Protocols: "4"})
	before := lab.Run(t, "stat", "-f", "-c", "%i", g.Path())
	g.ChangeFSID()
	if after := lab.Run(t, "stat", "-f", "-c", "%i", g.Path()); after == before {
		t.Errorf("the fsid is still %s", after)
	}
}

func TestProxyCountsCalls(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, g.Endpoint)
	lab.Run(t, "rpcinfo", "-T", "tcp", "-a", proxy.Host+".8.1", "nfs", "3") // port 8<<8 + 1
	if counts := proxy.TakeCounts(); counts["NULL"] != 1 || counts.Total() != 1 {
		t.Errorf("counted %v, want one NULL call", counts)
	}
}

func TestTheSandboxHasItsOwnProcessGroup(t *testing.T) {
	lab.NewNamespace(t)
	if syscall.Getpgrp() == 0 { // its leader is outside the pid namespace
		t.Error("the end of the shell that started the tests would kill a process that one of them has stopped")
	}
}
