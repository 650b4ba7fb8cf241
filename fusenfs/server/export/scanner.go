package export

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// scanner repairs the table of places by walking the export. It runs once after a start,
// which may follow a power cut, and then when a file is not at its place: after a change
// made behind the server's back, or the removal of the one known name of a hard-linked file.
type scanner struct {
	tree    *Tree
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu      sync.Mutex
	scans   progress
	started int
	running *scan
}

// progress counts scans. While it is complete, a file with no recorded place has no handle out.
type progress struct{ needed, finished int }

func (p progress) complete() bool { return p.finished >= p.needed }

type scan struct {
	dirs []uint64 // still to read; guarded by scanner.mu
	done chan struct{}
	err  error
}

func (s *scanner) start(t *Tree) {
	s.tree = t
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.scans.needed = 1 // the table's last writes may not have survived
}

func (s *scanner) stop() {
	s.cancel()
	s.workers.Wait()
}

func (s *scanner) progress() progress {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.scans
}

// distrust clears a wrong place, and calls for a scan that has not started yet. It is one step,
// or that scan could find the file first, and the right place be cleared with no scan to follow.
func (s *scanner) distrust(inode uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.scans.needed = s.started + 1
	s.tree.places.set(inode, place{})
}

// include makes a running scan read a directory, which may have moved to where it has already been.
func (s *scanner) include(dir uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		s.running.dirs = append(s.running.dirs, dir)
	}
}

// StartScan begins the first scan in the background, so that the first stale handle need not wait for it.
func (t *Tree) StartScan() { t.scanner.current() }

// current returns the running scan, and starts one if it is needed.
func (s *scanner) current() *scan {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil && !s.scans.complete() {
		s.started++
		s.running = &scan{dirs: []uint64{s.tree.root.id.inode}, done: make(chan struct{})}
		s.workers.Go(s.run)
	}
	return s.running
}

// await waits for the end of a scan, if one is needed.
func (s *scanner) await(deadline time.Time) error {
	running := s.current()
	if running == nil {
		return nil
	}
	select {
	case <-running.done:
		return running.err
	case <-time.After(time.Until(deadline)):
		return ErrSearching
	}
}

func (s *scanner) run() {
	began := time.Now()
	var err error
	for dir, ok := s.next(nil); ok; dir, ok = s.next(err) {
		err = s.read(dir)
	}
	if err == nil {
		s.tree.log.Info("walked the export to place its files", "took", time.Since(began))
	} else if s.ctx.Err() == nil {
		s.tree.log.Error("cannot walk the export to place its files", "error", err)
	}
}

// next returns a directory to read, or ends the scan.
func (s *scanner) next(err error) (uint64, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	running := s.running
	if last := len(running.dirs) - 1; last >= 0 && err == nil {
		dir := running.dirs[last]
		running.dirs = running.dirs[:last]
		return dir, true
	}
	if err == nil {
		s.scans.finished = s.started
	}
	running.err, s.running = err, nil
	close(running.done)
	return 0, false
}

func (s *scanner) read(inode uint64) error {
	t := s.tree
	t.names.RLock()
	dir, err := t.locate(inode)
	t.names.RUnlock()
	if err == nil {
		defer dir.Release()
		// A client may know by the access time that a directory is its own work, from before a restart.
		_, err = dir.readEntries(0, unix.O_NOATIME, func(entry dirent) (bool, error) {
			return true, errors.Join(s.note(dir, entry), s.ctx.Err())
		})
	}
	if isAbsent(err) || errors.Is(err, errUnplaced) || errors.Is(err, errMisplaced) || errors.Is(err, unix.EACCES) {
		return nil // gone since it was queued, or not the server's to read, like lost+found
	}
	return err
}

func (s *scanner) note(dir *File, entry dirent) error {
	if entry.name == draftName {
		dir.entries.Lock()
		defer dir.entries.Unlock()
		dir.dropDraft()
		return nil
	}
	if entry.kind != unix.DT_DIR && entry.kind != unix.DT_UNKNOWN {
		s.tree.places.set(entry.inode, place{dir.id.inode, entry.name})
		return nil
	}
	child, err := dir.child(entry.name)
	if isAbsent(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer child.Release()
	if child.kind.NeedDir() == nil {
		s.include(child.id.inode)
	}
	return nil
}
