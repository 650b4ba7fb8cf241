package nfs

import (
	"log/slog"

	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/state"
)

// Config is what a client of any version needs.
type Config struct {
	Source  options.Source
	Options options.Mount
	// Cred is presented by calls whose context names no other.
	Cred auth.Cred
	// ClientName is unique to the node and the mount, and the same after a resume.
	// If it is empty, the client makes up a random one.
	ClientName string
	// State keeps what a successor needs. It is nil for a client that has none.
	State *state.Store
	// OnLockLost, if set, is called with no lock of the client held. It must not block.
	OnLockLost func(File)
	// Volume labels the metrics.
	Volume string
	Log    *slog.Logger
}

// Info holds the facts about a server that stay the same while it is mounted.
type Info struct {
	Version           options.Version
	MaxRead, MaxWrite int // the least of the server's limit, rsize or wsize, and 1 MiB
	MaxName           int
	MaxFileSize       uint64
	Xattrs            bool
}
