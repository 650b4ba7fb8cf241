package client

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfstest"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/test/lab"
)

func TestMemory(t *testing.T) {
	for name, config := range map[string]nfstest.Config{
		"v3":   {Info: nfs.Info{Version: options.V3}, ClockGranularity: 4 * time.Millisecond, OmitAttrs: true},
		"v4.1": {Info: nfs.Info{Version: options.V41}, ClockOffset: -time.Hour, ReuseFileIDs: true, HandlesHoldFileID: true, RerunWrites: true},
		"v4.2": {Info: nfs.Info{Version: options.V42, Xattrs: true}},
	} {
		t.Run(name, func(t *testing.T) {
			for name, test := range conformance {
				t.Run(name, func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						server := &memoryServer{Server: nfstest.NewServer(config)}
						top := site{Endpoint: lab.Endpoint{Host: "memory.invalid"}, path: "/", version: string(config.Info.Version), memory: server}
						test(t, top.subdirectory(t))
					})
				})
			}
		})
	}
}

// memoryServer does for the clients that are dialled through it what a lab.Proxy would.
type memoryServer struct {
	*nfstest.Server

	mu        sync.Mutex
	clients   []string
	trap      trap
	blackHole bool
	dropped   int
}

// trap is a fault that the next matching call sets off.
type trap struct {
	matches            func(lab.Call) bool
	atReply, blackHole bool
}

func (s *memoryServer) dial(ctx context.Context, config nfs.Config) (nfs.Client, nfs.Entry, error) {
	client := s.Dial(config)
	s.mu.Lock()
	s.clients = append(s.clients, config.ClientName)
	s.mu.Unlock()
	root, err := client.Root(ctx)
	return client, root, err
}

func (s *memoryServer) proxied() *memoryServer {
	proxy := &memoryServer{Server: s.Server}
	s.Intercept(proxy.forward)
	return proxy
}

// wireName is what a lab.Proxy would call the operation.
func wireName(op nfstest.Op) string {
	others := map[nfstest.Op]string{nfstest.OpMake: "MKDIR", nfstest.OpRemoveDir: "RMDIR", nfstest.OpUnlock: "LOCKU"}
	return cmp.Or(others[op], strings.ToUpper(string(op)))
}

func (s *memoryServer) forward(_ context.Context, call nfstest.Call, execute func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	sprung := s.trap
	if !slices.Contains(s.clients, call.Client) || sprung.matches == nil || !sprung.matches(lab.Call{Name: wireName(call.Op)}) {
		return execute()
	}
	if s.trap = (trap{}); sprung.atReply {
		_ = execute()
		s.dropped++
	}
	if sprung.blackHole {
		s.setBlackHole(true)
	}
	return nfstest.ErrLost
}

func (s *memoryServer) setBlackHole(on bool) {
	s.blackHole = on
	for _, client := range s.clients {
		if on {
			s.Disconnect(client)
		} else {
			s.Reconnect(client)
		}
	}
}

func (s *memoryServer) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *memoryServer) BlackHole() { s.locked(func() { s.setBlackHole(true) }) }
func (s *memoryServer) Heal()      { s.locked(func() { s.setBlackHole(false) }) }

// DropConnections has no connections to drop, so it loses the next reply.
func (s *memoryServer) DropConnections() {
	s.Intercept(nfstest.OnReply(nfstest.Calls("").Once(), nfstest.Fail(nfstest.ErrLost)))
}

func (s *memoryServer) DropReply(matches func(lab.Call) bool) {
	s.locked(func() { s.trap = trap{matches: matches, atReply: true} })
}

func (s *memoryServer) BlackHoleAtCall(matches func(lab.Call) bool) {
	s.locked(func() { s.trap = trap{matches: matches, blackHole: true} })
}

func (s *memoryServer) BlackHoleAtReply(matches func(lab.Call) bool) {
	s.locked(func() { s.trap = trap{matches: matches, atReply: true, blackHole: true} })
}

func (s *memoryServer) IsBlackHole() (is bool) {
	s.locked(func() { is = s.blackHole })
	return is
}

func (s *memoryServer) DroppedReplies() (n int) {
	s.locked(func() { n = s.dropped })
	return n
}

func (s *memoryServer) TakeCounts() lab.Counts {
	counts := lab.Counts{}
	for op, n := range s.Server.TakeCounts() {
		counts[wireName(op)] = n
	}
	return counts
}
