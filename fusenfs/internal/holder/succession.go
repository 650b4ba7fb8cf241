package holder

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// checkInterval is how often a holder looks at its socket's path, and at whether it may stop.
	checkInterval = 250 * time.Millisecond
	// signalSpread is how far apart a holder and its client may hear of it when they are stopped together.
	signalSpread = 2 * time.Second
)

// Config holds a holder's settings.
type Config struct {
	Socket string
	// TakeOver has the holder replace one that runs on Socket, and stop only for a successor that
	// does the same. There is then no moment without a holder, whatever the plugin does meanwhile.
	TakeOver bool
	Ready    func() // if set, is called once the holder answers and has all that its predecessor had
	Log      *slog.Logger
}

// Serve holds descriptors for clients of the socket. Once ctx has ended, it returns as soon as that
// would close no descriptor's last copy.
func Serve(ctx context.Context, config Config) error {
	s := &server{Config: config, held: map[string][]int{}}
	if err := s.open(); err != nil {
		return err
	}
	defer func() { s.close() }()
	s.Log.Info("holding", "socket", s.Socket)
	if s.Ready != nil {
		s.Ready()
	}
	var told time.Time // when it was told to stop
	for stopping := ctx.Done(); ; {
		select {
		case <-stopping:
			told, stopping = time.Now(), nil
			s.Log.Info("stopping as soon as the mounts can do without this holder; a second signal stops it now")
		case <-time.After(checkInterval):
		}
		if !told.IsZero() && s.release(!s.TakeOver && time.Since(told) > signalSpread) {
			return nil
		}
		if err := s.keepReachable(); err != nil { // giving up would put every mount at risk
			s.Log.Error("cannot take the socket back", "error", err)
		}
	}
}

func (s *server) open() (err error) {
	if !s.TakeOver {
		s.socket, err = listen(s.Socket)
	} else if s.socket, err = displace(s.Socket); err == nil {
		s.inherit() // meanwhile connections queue, so that no client sees a part of what is held
	}
	if err != nil {
		return fmt.Errorf("listen on %s: %w", s.Socket, err)
	}
	ctx, hangUp := context.WithCancel(context.Background())
	socket := s.socket
	s.close = func() {
		if socket.isAt(s.Socket) {
			_ = os.Remove(s.Socket) // the next holder replaces a socket that is left
		}
		_ = socket.Close()
		hangUp()
	}
	go s.accept(ctx, socket)
	return nil
}

// inherit copies what the predecessor holds. It asks as any client would, so every release can be one.
func (s *server) inherit() {
	predecessor := &Client{path: s.Socket + previousSuffix}
	for {
		keys, err := predecessor.Keys()
		for _, key := range keys {
			var descriptors []int
			if descriptors, err = predecessor.Get(key); err != nil {
				break
			} else if len(descriptors) > 0 {
				s.replace(key, descriptors)
			}
		}
		if err == nil {
			_ = os.Remove(predecessor.path) // there is none without a predecessor
			return
		}
		s.Log.Warn("waiting for the previous holder", "error", err)
		time.Sleep(checkInterval)
	}
}

// keepReachable restores the path if a predecessor has removed it, and takes it back from a successor that has died.
func (s *server) keepReachable() error {
	if !s.TakeOver || s.socket.isAt(s.Socket) {
		return nil
	}
	_ = os.Link(s.Socket+spareSuffix, s.Socket) // fails if the path exists
	if taken, err := occupied(s.Socket); taken || err != nil {
		return err
	}
	s.close() // watchers then put everything again
	return s.open()
}

// release closes every descriptor and refuses all further requests, if a successor has them or, with
// toClients, if clients attend to them all.
func (s *server) release(toClients bool) bool {
	succeeded := false
	if !s.socket.isAt(s.Socket) { // a successor answers only once it has everything
		_, err := (&Client{path: s.Socket}).call(message{kind: listRequest}, patience)
		succeeded = err == nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, descriptors := range s.held {
		if !succeeded && (!toClients || !slices.ContainsFunc(descriptors, attended)) {
			return false
		}
	}
	for _, descriptors := range s.held {
		CloseAll(descriptors)
	}
	s.held = nil
	return true
}

// Attend tells holders that this process has its own copies of a key's descriptors, and will give
// them to the next holder. fd is one of the key's files, opened anew. The mark ends with the process.
func Attend(fd int) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
}

// StopAttending must come before a departing process's last [Client.Sync]. A holder then either sees
// that it must stay, or has stopped already and fails that call.
func StopAttending(fd int) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
}

func attended(fd int) bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}
