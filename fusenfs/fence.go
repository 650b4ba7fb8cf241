package fusenfs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// fence is a lock on a mount's state. It makes sure that two processes never serve one
// mount, whatever becomes of the holder. Short of Close, the kernel drops it only when
// the last thread of its process has ended.
type fence struct{ fd int }

// lockState waits for the fence of a state file.
func lockState(ctx context.Context, stateFile int) (*fence, error) {
	// Opened anew, because a lock is shared by every copy of a descriptor, the holder's too.
	fd, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", stateFile), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the resumable state through /proc: %w", err)
	}
	busy := func(err error) bool { return errors.Is(err, unix.EWOULDBLOCK) }
	if err = retry(ctx, func() error { return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) }, busy); err == nil {
		return &fence{fd}, nil
	} else if busy(err) {
		err = fmt.Errorf("%w by another process; stop that one first", ErrInUse)
	}
	return nil, errors.Join(err, unix.Close(fd))
}

// retry repeats attempt, with growing pauses, while its error is temporary and ctx lasts.
func retry(ctx context.Context, attempt func() error, temporary func(error) bool) error {
	err := attempt()
	for delay := time.Millisecond; temporary(err) && ctx.Err() == nil; delay = min(2*delay, 50*time.Millisecond) {
		time.Sleep(delay)
		err = attempt()
	}
	return err
}

func (f *fence) guards(stateFile int) bool {
	var locked, other unix.Stat_t
	return unix.Fstat(f.fd, &locked) == nil && unix.Fstat(stateFile, &other) == nil && locked.Dev == other.Dev && locked.Ino == other.Ino
}

func (f *fence) Close() error { return unix.Close(f.fd) }
