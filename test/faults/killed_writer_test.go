package faults_test

import (
	"os"
	"syscall"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

func TestWriterCanBeKilledInAnOutageAndLosesNothing(t *testing.T) {
	t.Parallel()
	server, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	proxy := lab.StartProxy(t, server.Endpoint)
	m := ns.Mount(t, proxy.Source(lab.AllSquash), "vers=4.1")
	writer, data := m.Process(t), lab.Data(1, 100_000)
	file := writer.Open(t, "file", os.O_WRONLY|os.O_CREATE)
	lab.Check(t, file.WriteAt(data[:1], 0))
	lab.Check(t, file.Sync())

	proxy.BlackHole()
	lab.Check(t, file.WriteAt(data, 0))
	lab.Go(file.Sync).ExpectBlocked(t, 3*time.Second)
	writer.Signal(syscall.SIGKILL)
	if !writer.ExitsWithin(lab.Patience) {
		t.Error("the writer outlived SIGKILL")
	}

	proxy.Heal()
	m.Remount()
	m.ExpectFile(t, "file", data)
}
