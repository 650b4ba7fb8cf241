package server

import (
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/server/clients"
)

// docs/server.md lists these, and clients.MaxChannel.
const (
	maxIO              = 1 << 20
	maxCopy            = 64 << 20
	maxRequestsPerConn = 32
	maxRequestBytes    = 256 << 20 // of all requests in memory; further ones stay unread
	maxSmallReply      = 256       // bytes of a READ that never waits, and so cannot delay an OPEN before it
	maxLargeReplies    = 256       // further READs and READDIRs wait their turn

	greetingTimeout = 10 * time.Second // for the first call, and the TLS handshake
	transferTimeout = 30 * time.Second // for the rest of a call that has begun, or for a reply
	idleSweep       = 10 * time.Second
)

// Limits bounds what clients can make the server keep.
type Limits struct {
	clients.Limits
	Connections int
	IdleFiles   int
}

// DefaultLimits fits into the process's limit on descriptors. A file takes up to three.
func DefaultLimits() Limits {
	descriptors := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors)
	share := func(most, divisor uint64) int { return int(min(most, descriptors.Cur/divisor)) }
	return Limits{
		Limits:      clients.Limits{Clients: 4096, SessionsPerClient: 4, Opens: share(65536, 4), Locks: 65536, LocksPerFile: 4096},
		Connections: share(4096, 16),
		IdleFiles:   share(4096, 32),
	}
}
