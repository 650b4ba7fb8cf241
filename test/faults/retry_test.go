package faults_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// Each of these fails if it is blindly done twice. name picks its call out on the wire.
var mutations = []struct{ script, name string }{
	{"mkdir made-dir", "made-dir"},
	{"set -o noclobber; echo text >made-file", "made-file"},
	{"ln -s made-file made-symlink", "made-symlink"},
	{"mkfifo made-fifo", "made-fifo"},
	{"ln made-file made-link", "made-link"},
	{"mv -T old-name new-name", "new-name"},
	{"unlink doomed-file", "doomed-file"},
	{"rmdir doomed-dir", "doomed-dir"},
}

func mutates(name string) func(lab.Call) bool {
	calls := []string{"MKDIR", "CREATE", "OPEN", "SYMLINK", "MKNOD", "LINK", "RENAME", "REMOVE", "RMDIR"}
	return func(c lab.Call) bool {
		return slices.Contains(calls, c.Name) && bytes.Contains(c.Message, []byte(name))
	}
}

// testMutations runs each mutation through lose, which must see to it that its reply is lost.
func testMutations(t *testing.T, s *server, lose func(call func(lab.Call) bool, run func() error) error) {
	m := s.mount("")
	m.Sh(t, "install -d -o 7 home")
	user := m.As(7, 8).In(m.Path("home"))
	user.Sh(t, "mkdir doomed-dir; touch doomed-file old-name")
	m.Remount() // nothing is open, so the files are removed and not set aside
	for i, mutation := range mutations {
		lab.Check(t, lose(mutates(mutation.name), func() error {
			_, err := user.Try(mutation.script)
			return err
		}))
		if s.proxy.DroppedReplies() != i+1 {
			t.Fatalf("%q lost no reply, so it tests nothing; calls: %v", mutation.script, s.proxy.TakeCounts())
		}
	}
	m.Remount()
	user.Expect(t, "stat -c '%n %u:%g %a %h' *; cat made-symlink", `made-dir 7:8 755 2
made-fifo 7:8 644 1
made-file 7:8 644 2
made-link 7:8 644 2
made-symlink 7:8 777 1
new-name 7:8 644 1
text`)
}

func TestLostReply(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		testMutations(t, s, func(call func(lab.Call) bool, run func() error) error {
			s.proxy.DropReply(call)
			return finishes(t, run)
		})
	})
}

// The restart empties the server's reply cache, so the client must look at the result.
func TestLostReplyAndRestart(t *testing.T) {
	on(t, local, lab.GaneshaConfig{Graceless: true}, func(t *testing.T, s *server) {
		testMutations(t, s, func(call func(lab.Call) bool, run func() error) error {
			s.proxy.BlackHoleAtReply(call)
			running := lab.Go(run)
			lab.Eventually(t, "the reply", s.proxy.IsBlackHole)
			s.kill()
			s.start()
			s.proxy.Heal()
			return running.Wait(t)
		})
	})
}

// A call that is sent again must not take another node's file for its own work.
func TestRetriedCreateStillMeetsARival(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m, rival := s.mount(""), s.mountDirect()
		s.proxy.BlackHoleAtCall(mutates("contested"))
		creating := lab.Go(func() error {
			m.ExpectFailure(t, "set -o noclobber; echo loser >contested", "exist")
			return nil
		})
		lab.Eventually(t, "the call", s.proxy.IsBlackHole)
		rival.Sh(t, "set -o noclobber; echo winner >contested")
		s.proxy.Heal()
		lab.Check(t, creating.Wait(t))
		lab.ExpectData(t, "the file on the server", s.stored("contested"), []byte("winner\n"))
	})
}

func TestDroppedConnectionsUnderLoad(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		m := s.mount("nconnect=2")
		s.proxy.SetDelay(2 * time.Millisecond) // so that calls are in flight when a connection goes
		work := lab.Start(t, "writers", m.Command("bash", "-ec", `
			for writer in 1 2 3; do
				(for n in $(seq 15); do
					mkdir $writer.tmp; seq $n 40000 >$writer.tmp/file; mv $writer.tmp $writer.$n; echo $n >>$writer.log
				done) &
				writers+=($!)
			done
			for pid in "${writers[@]}"; do wait $pid; done`))
		for drops := 0; drops < 20 && !work.ExitsWithin(50*time.Millisecond); drops++ {
			s.proxy.DropConnections()
		}
		lab.Check(t, work.Wait())
		s.mountDirect().Sh(t, `for writer in 1 2 3; do
			seq 15 | cmp - $writer.log
			for n in $(seq 15); do seq $n 40000 | cmp - $writer.$n/file; done
		done`)
	})
}
