package owners_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// A new file's record is written after its name appears. These tests stop time between the two.

// making is a file that a user of its own makes, in a directory of its own.
type making struct {
	path   string
	uid    int
	script string // takes the path
	mode   string
}

var makings = []making{
	{"1/file", 1231, `umask 077; echo secret > "$1"`, "600"},
	{"2/dir", 1232, `mkdir -m 700 "$1"`, "700"},
	{"3/link", 1233, `ln -s nowhere "$1"`, "777"},
	{"4/fifo", 1234, `umask 007; mkfifo "$1"`, "660"},
}

const makersGroup = 4321

func (f making) by(m *lab.Mount) lab.User { return m.As(f.uid, makersGroup) }

func (f making) start(m *lab.Mount) *lab.Pending { return inBackground(f.by(m), f.script, f.path) }

func (f making) owner() string { return fmt.Sprintf("%d:%d/%s", f.uid, makersGroup, f.mode) }

// recordsOf matches a call that carries the owner of one of the files, once its name is on the server.
func (s share) recordsOf(files ...making) func(lab.Call) bool {
	return func(call lab.Call) bool {
		return slices.ContainsFunc(files, func(f making) bool {
			ids := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(f.uid)), makersGroup)
			return bytes.Contains(call.Message, ids) && s.has("volume/"+f.path)
		})
	}
}

// slowMaker is a mount on node a whose records can be kept from the server.
type slowMaker struct {
	*lab.Mount
	share share
	proxy *lab.Proxy
}

const makeParents = "mkdir -m 777 1 2 3 4; sync 1 2 3 4"

func newSlowMaker(t *testing.T, s share) slowMaker {
	t.Helper()
	proxied, proxy := s.behindProxy(t)
	m := slowMaker{proxied.mount(t, s.a, "volume"), s, proxy}
	m.Sh(t, makeParents)
	return m
}

// makeAndHold returns once the files have their names, and the writes of their records are held.
// made waits for the makers, who may need those writes.
func (m slowMaker) makeAndHold(t *testing.T, files ...making) (made func() []error) {
	t.Helper()
	m.proxy.Hold(m.share.recordsOf(files...))
	var makers []*lab.Pending
	for _, f := range files {
		before := m.proxy.Held()
		makers = append(makers, f.start(m.Mount))
		lab.Eventually(t, "the record of "+f.path, func() bool { return m.proxy.Held() > before })
	}
	return func() (failures []error) {
		for _, maker := range makers {
			if err := maker.Wait(t); err != nil {
				failures = append(failures, err)
			}
		}
		return failures
	}
}

func (m slowMaker) release(t *testing.T, made func() []error) {
	t.Helper()
	m.proxy.Release()
	if failures := made(); failures != nil {
		t.Fatal(failures)
	}
}

func expectMakers(t *testing.T, m *lab.Mount, files ...making) {
	t.Helper()
	var paths, want []string
	for _, f := range files {
		paths, want = append(paths, f.path), append(want, f.owner())
	}
	// At once, since each may wait a moment for its record.
	m.Sh(t, `for file; do stat "$file" > /dev/null & done; wait`, paths...)
	m.Expect(t, owners(strings.Join(paths, " ")), strings.Join(want, " "))
}

func TestNewFilesStayPrivateUnderAnFSGroup(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		_, err := s.ownersCommand(t, "volume", "fusenfs owners 1\nfsgroup 3001\nd 0 3001 0777 \".\"\nend", "import")
		lab.Check(t, err)
		maker, other := newSlowMaker(t, s), s.mount(t, s.b, "volume")
		made := maker.makeAndHold(t, makings...)
		other.As(5678, 5678, 3001).ExpectFailure(t, ": <> 1/file", "Permission denied")
		other.As(5678, 5678, 3001).ExpectFailure(t, "ls 2/dir", "Permission denied")
		expectMakers(t, other, makings...)
		maker.release(t, made)
		expectMakers(t, other, makings...)
	})
}

func TestAReplicaMayUseWhatAnotherHasJustMade(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		maker, other := newSlowMaker(t, s), s.mount(t, s.b, "volume")
		file, dir := makings[0], makings[1]
		made := maker.makeAndHold(t, file, dir)
		file.by(other).Sh(t, ": >> 1/file")
		dir.by(other).Expect(t, "mkdir -p 2/dir; touch 2/dir/mine; ls 2/dir", "mine")
		maker.release(t, made)
	})
}

const (
	changeAll = `chmod 640 1/file & a=$!; chgrp 77 2/dir & b=$!; chown -h 55:77 3/link & c=$!; chown 56 4/fifo; wait $a; wait $b; wait $c`
	changed   = "1231:4321/640 1232:77/700 55:77/777 56:4321/660"
)

func TestALateRecordUndoesNoChange(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		maker, other := newSlowMaker(t, s), s.mount(t, s.b, "volume")
		made := maker.makeAndHold(t, makings...)
		changes := inBackground(other.User, changeAll)
		// The changes may wait for the records. If they do not, this lets them come first.
		changes.EndsWithin(4 * time.Second)
		maker.release(t, made)
		lab.Check(t, changes.Wait(t))
		maker.Unmount()
		other.Remount()
		other.Expect(t, owners("1/file 2/dir 3/link 4/fifo"), changed)
	})
}

// A crash empties the server's cache of replies, so it carries out a repeated write again.
func TestARecordThatIsSentAgainUndoesNoChange(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		maker, other := newSlowMaker(t, s), s.mount(t, s.b, "volume")
		dir := makings[1]
		maker.proxy.BlackHoleAtReply(s.recordsOf(dir))
		made := dir.start(maker.Mount)
		lab.Eventually(t, "the record's reply to be lost", maker.proxy.IsBlackHole)
		other.Sh(t, "chown 55:77 2/dir; chmod 750 2/dir")
		s.server.Crash()
		maker.proxy.Heal()
		lab.Check(t, made.Wait(t))
		maker.Sh(t, "sync 2/dir")
		maker.Unmount()
		other.Remount()
		other.Expect(t, owners("2/dir"), "55:77/750")
	})
}

func TestFilesOfAKilledMountAreTheirMakers(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		maker := newSlowMaker(t, s)
		made := maker.makeAndHold(t, makings...)
		maker.Plugin.Kill()
		made()
		s.server.Crash()
		s.onDisk(t, "cp -a volume copy")

		expectMakers(t, s.mount(t, s.b, "volume", "ro"), makings...)
		next := s.mount(t, s.b, "volume")
		expectMakers(t, next, makings...)
		makings[1].by(next).Sh(t, "touch 2/dir/more")
		next.Remount()
		expectMakers(t, next, makings...)
		expectMakers(t, s.mount(t, s.b, "copy"), makings...)
	})
}

func TestAMountIsKilledBeforeItHearsOfItsFile(t *testing.T) {
	onEachShare(t, func(t *testing.T, s share) {
		maker, dir := newSlowMaker(t, s), makings[1]
		maker.proxy.BlackHoleAtReply(func(call lab.Call) bool {
			return call.Name != "LOOKUP" && bytes.Contains(call.Message, []byte("\x00\x00\x00\x03dir\x00"))
		})
		made := dir.start(maker.Mount)
		lab.Eventually(t, "the reply to be lost", maker.proxy.IsBlackHole)
		maker.Plugin.Kill()
		if made.Wait(t) == nil {
			t.Fatal("mkdir ended before its reply was lost")
		}
		expectMakers(t, s.mount(t, s.b, "volume"), dir)
	})
}
