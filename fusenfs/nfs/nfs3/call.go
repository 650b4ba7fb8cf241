package nfs3

import (
	"context"
	"errors"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

type procedure struct {
	number  uint32
	name    string
	mutates bool
}

// The procedures of RFC 1813 section 3.3.
var (
	procNull        = procedure{0, "NULL", false}
	procGetAttr     = procedure{1, "GETATTR", false}
	procSetAttr     = procedure{2, "SETATTR", true}
	procLookup      = procedure{3, "LOOKUP", false}
	procReadLink    = procedure{5, "READLINK", false}
	procRead        = procedure{6, "READ", false}
	procWrite       = procedure{7, "WRITE", true}
	procCreate      = procedure{8, "CREATE", true}
	procMkdir       = procedure{9, "MKDIR", true}
	procSymlink     = procedure{10, "SYMLINK", true}
	procMknod       = procedure{11, "MKNOD", true}
	procRemove      = procedure{12, "REMOVE", true}
	procRmdir       = procedure{13, "RMDIR", true}
	procRename      = procedure{14, "RENAME", true}
	procLink        = procedure{15, "LINK", true}
	procReadDir     = procedure{16, "READDIR", false}
	procReadDirPlus = procedure{17, "READDIRPLUS", false}
	procFSStat      = procedure{18, "FSSTAT", false}
	procFSInfo      = procedure{19, "FSINFO", false}
	procPathConf    = procedure{20, "PATHCONF", false}
	procCommit      = procedure{21, "COMMIT", false}
)

const (
	statusBadHandle nfs.Status = 10001
	statusJukebox   nfs.Status = 10008
)

// callOf returns a call of any of the programs, whose reply goes to decode.
func callOf(proc procedure, args *xdr.Encoder, decode func(*xdr.Decoder)) *rpc.Call {
	return &rpc.Call{
		Procedure: proc.number, Name: proc.name, Mutates: proc.mutates, Args: args.Bytes(),
		Decode: func(d *xdr.Decoder) error {
			decode(d)
			return nil
		},
	}
}

// request is one NFS call.
type request struct {
	proc    procedure
	args    *xdr.Encoder
	payload []byte
	// open, if its Open is set, holds the call back while that file's locks are in doubt.
	open nfs.File
	// results reads what follows a status of OK.
	results func(*xdr.Decoder)
	keep    func(*rpc.Buffer) // see rpc.Call

	// sent is set once the call may have reached the server, and resent once it may have done so twice.
	sent, resent bool
}

// do makes a call, again for as long as the server answers JUKEBOX.
func (c *client) do(ctx context.Context, r *request) error {
	ctx, watched := c.rpc.Watch(ctx, r.proc.name, rpc.TheServer)
	defer watched.End()
	for attempt := 0; ; attempt++ {
		var status nfs.Status
		call := callOf(r.proc, r.args, func(d *xdr.Decoder) {
			if status = nfs.Status(d.Uint32()); status == 0 {
				r.results(d)
			}
		})
		call.Payload, call.Keep = r.payload, r.keep
		if r.open.Open != 0 {
			if err := c.opens.check(r.open.Open); err != nil {
				return err
			}
			call.BeforeSend = func(resend bool) error {
				if resend && r.proc.mutates {
					return c.locks.confirm(uninterruptible(ctx), r.open)
				}
				return c.locks.confirm(ctx, r.open)
			}
		}
		err := c.rpc.Do(ctx, call)
		r.sent, r.resent = r.sent || call.Sends > 0, r.resent || call.Sends > 1
		switch {
		case errors.Is(err, rpc.ProcedureUnavailable):
			return nfs.ErrNotSupp
		case err != nil || status == 0:
			return err
		case status == statusBadHandle:
			return nfs.ErrStale
		case status != statusJukebox:
			return status
		}
		if r.resent && r.proc.mutates {
			ctx = uninterruptible(ctx)
		}
		if err := c.rpc.Pause(ctx, attempt, "delay"); err != nil {
			return err
		}
	}
}

// uninterruptible is for the calls that follow one that may have changed something:
// EINTR would tell the caller that nothing happened.
func uninterruptible(ctx context.Context) context.Context { return interrupt.With(ctx, nil) }
