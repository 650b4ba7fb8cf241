package holder

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A holder that takes over keeps further names for sockets, beside the path that it was given.
const (
	// spareSuffix makes a second name of its own socket. A predecessor may remove the first name as
	// it exits, and a plugin that found no socket just then would conclude that nothing is held.
	spareSuffix = ".2"
	// previousSuffix names the predecessor's socket until all that it holds has been copied.
	previousSuffix = ".1"
)

// socket is a listener, and the file that leads to it.
type socket struct {
	*net.UnixListener
	file fs.FileInfo
}

func checkPath(path string) error {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; path == "" || len(path) > limit {
		return fmt.Errorf("the path of a socket must have 1 to %d bytes, not %d", limit, len(path))
	}
	return nil
}

func dial(path string) (*net.UnixConn, error) {
	conn, err := net.DialUnix(network, nil, &net.UnixAddr{Net: network, Name: path})
	if errors.Is(err, unix.ENOENT) {
		if spare, err := net.DialUnix(network, nil, &net.UnixAddr{Net: network, Name: path + spareSuffix}); err == nil {
			return spare, nil
		}
	}
	return conn, err
}

// occupied reports whether a holder listens at path.
func occupied(path string) (bool, error) {
	if err := checkPath(path); err != nil {
		return false, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return false, errors.New("it exists and is not a socket")
	}
	conn, err := dial(path)
	if err == nil {
		return true, conn.Close()
	}
	if err = unlessAbsent(err); err != nil {
		return false, fmt.Errorf("it may be in use: %w", err)
	}
	return false, nil
}

// listen refuses a path that another holder has.
func listen(path string) (socket, error) {
	if taken, err := occupied(path); err != nil {
		return socket{}, err
	} else if taken {
		return socket{}, errors.New("another holder is listening there; stop it, or add --take-over")
	}
	return bind(path)
}

// displace leads new connections to path to a new socket, in one step. Any holder that had the
// path can then be reached at path+previousSuffix.
func displace(path string) (socket, error) {
	spare := path + spareSuffix
	if err := checkPath(spare); err != nil {
		return socket{}, err
	}
	taken, err := occupied(path)
	if taken {
		_ = os.Link(spare, path) // in case only the spare name is left
		err = replaceWithLink(path+previousSuffix, path)
	}
	if err != nil {
		return socket{}, err
	}
	s, err := bind(spare)
	if err != nil {
		return socket{}, err
	}
	if err := replaceWithLink(path, spare); err != nil {
		return socket{}, errors.Join(err, s.Close())
	}
	return s, nil
}

func replaceWithLink(path, target string) error {
	temporary := path + ".tmp"
	_ = os.Remove(temporary) // if it stays, the link fails
	if err := os.Link(target, temporary); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

func bind(path string) (s socket, err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return s, err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	if s.UnixListener, err = net.ListenUnix(network, &net.UnixAddr{Net: network, Name: path}); err != nil {
		return s, err
	}
	if err = os.Chmod(path, 0o600); err == nil {
		s.file, err = os.Lstat(path)
	}
	if err != nil {
		return socket{}, errors.Join(err, s.Close())
	}
	s.SetUnlinkOnClose(false) // by then the path may be a successor's
	return s, nil
}

func (s socket) isAt(path string) bool {
	file, err := os.Lstat(path)
	return err == nil && os.SameFile(file, s.file)
}
