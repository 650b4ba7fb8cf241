package sanity

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// stranded is a pod that has written to a volume whose server it can no longer reach.
type stranded struct {
	*pod
	proxy *lab.Proxy
	other lab.User // the same volume, from a node that can
}

// strand runs a pod that writes text to each of two files during an outage, and is then deleted.
func strand(t *testing.T, flags ...string) stranded {
	g, ns := lab.StartGanesha(t, lab.GaneshaConfig{}), lab.NewNamespace(t)
	socket := filepath.Join(lab.TempDir(t), "holder.sock")
	ns.StartFusenfs(t, "hold", "--socket", socket).AwaitListening("unix", socket)
	s := stranded{proxy: lab.StartProxy(t, g.Endpoint)}
	v := startController(t).create(claim("claim", classOn(s.proxy.Endpoint, lab.AllSquash)))
	s.pod = startNodeIn(t, ns, append(flags, "--holder", socket)...).run(v)
	s.other = lab.NewNamespace(t).Mount(t, g.Source(lab.AllSquash+"/claim"), "").User

	s.Sh(t, "echo -n old >quiet; echo -n old >busy")
	writer := s.Process(t)
	files := []lab.File{writer.Open(t, "quiet", os.O_WRONLY), writer.Open(t, "busy", os.O_WRONLY)}
	s.proxy.BlackHole()
	for _, file := range files {
		lab.Check(t, file.Write([]byte("acknowledged")))
	}
	if writer.Signal(syscall.SIGKILL); !writer.ExitsWithin(lab.Patience) {
		t.Fatal("the writer outlived SIGKILL")
	}
	expectPrompt(t, "unpublish", s.unpublish)
	return s
}

// statStaging does what the kubelet does before it unstages.
func (p *pod) statStaging(t *testing.T) {
	t.Helper()
	p.node.ns.Expect(t, `timeout -s KILL 30 stat --cached=never -c %F "`+p.request.GetStagingTargetPath()+`"`, "directory")
}

func TestWritesOutliveTheirPodAndItsUnstage(t *testing.T) {
	t.Parallel()
	s := strand(t)
	s.statStaging(t)
	s.node.killAndStart()
	s.statStaging(t)
	expectPrompt(t, "unstage", s.unstage)
	s.stop() // both calls again

	s.other.Sh(t, "echo -n newer >busy")
	lab.Check(t, s.node.Stop())
	s.node.start()
	s.node.killAndStart()
	s.proxy.Heal()

	lab.Eventually(t, "the volume to be staged again", func() bool { return s.stage() == nil })
	s.start().Expect(t, "cat quiet; echo; cat busy", "acknowledged\nnewer")
	if log := s.node.Log(); strings.Count(log, "written data was not saved") != 1 || !strings.Contains(log, "changed on the server") {
		t.Errorf("the log does not report exactly the one file that was given up:\n%s", log)
	}
	s.stop()
}

func TestWritesAreGivenUpAfterTheStatedTime(t *testing.T) {
	t.Parallel()
	s := strand(t, "--keep-unsaved", "3s")
	expectPrompt(t, "unstage", s.unstage)
	s.node.AwaitLog("24 written bytes were not saved")
	s.proxy.Heal()
	s.start().Expect(t, "cat quiet", "old")
}

func TestStagingPathAnswersIfNoPodEverStarted(t *testing.T) {
	t.Parallel()
	proxy := lab.StartProxy(t, lab.StartBuiltin(t, lab.BuiltinConfig{}).Endpoint)
	p := startNode(t).newPod(startController(t).create(claim("claim", classOn(proxy.Endpoint, "/"))), "actimeo=0")
	lab.Check(t, p.stage())
	proxy.BlackHole()
	p.statStaging(t)
}
