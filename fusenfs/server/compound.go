package server

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
	"fusenfs.io/csi/fusenfs/server/clients"
	"fusenfs.io/csi/fusenfs/server/export"
)

// compound is one running COMPOUND.
type compound struct {
	*Server
	ctx    context.Context
	conn   *connection
	header wire.CallHeader
	call   *rpc.Request
	reply  *wire.Message

	request        *clients.Request // nil until SEQUENCE
	mustCache      bool
	index          int // of the running operation
	current, saved cursor

	changes      export.Batch
	firstChange  position
	changesToEnd []func() // see changing

	buffers []*rpc.Buffer // that the reply refers to
}

// cursor is a current or saved file handle, with its stateid (RFC 8881 section 16.2.3.1).
type cursor struct {
	file    *export.File
	stateID wire.StateID
	// unopened stands for file until an operation needs more than the handle.
	unopened nfs.Handle
}

// position is an operation and where its result starts.
type position struct {
	op            wire.Op
	index, offset int
}

// answer is the handler of COMPOUND. The reply refers to the buffers, so they go only after it is sent.
func (s *Server) answer(ctx context.Context, call *rpc.Request) error {
	c := compound{Server: s, ctx: ctx, header: wire.DecodeCallHeader(&call.Args), call: call, reply: wire.NewMessage(call.Reply)}
	c.conn = ctx.Value(connectionKey{}).(*connection)
	if call.Args.Err() != nil {
		return rpc.GarbageArguments
	}
	defer c.changes.Finish()
	defer c.releaseBuffers()
	c.run()
	return call.Send(c.reply.Buffers()...)
}

func (c *compound) run() {
	defer countRequest(time.Now())
	start := c.reply.Len()
	c.reply.BeginReply(c.header.Tag)
	if c.header.Minor != 1 && c.header.Minor != 2 {
		c.reply.EndReply(wire.ErrMinorVersMismatch, 0)
		return
	}
	status := wire.OK
	for ; status == wire.OK && uint32(c.index) < c.header.Count; c.index++ {
		status = c.step()
		if c.request != nil && c.request.Reply != nil {
			c.reply.Truncate(start)
			c.reply.Fixed(c.request.Reply)
			return
		}
	}
	if failed := c.flush(); failed != wire.OK {
		status, c.index = failed, c.firstChange.index+1
	}
	c.reply.EndReply(status, c.index)
	c.current.file.Release()
	c.saved.file.Release()
	if c.request != nil && !c.request.Retry {
		var keep []byte
		if c.reply.Len() <= int(c.request.Channel.MaxResponseCached) || c.mustCache {
			keep = bytes.Join(c.reply.Buffers(), nil)[start:]
		}
		c.request.Finish(keep)
	}
}

// flush makes the changes so far stable. If it cannot, the reply ends with the first of them.
func (c *compound) flush() wire.Status {
	err := c.changes.Flush()
	if err == nil {
		return wire.OK
	}
	status, code := c.statusOf(c.firstChange.op, err), c.firstChange.op.Code()
	if awaitsFlush(code) && code != wire.OpWrite {
		status = nfs.ErrIO // the name has changed, which any other status would deny
	}
	return c.fail(c.firstChange, status)
}

// awaitsFlush marks the operations that begin only once all before them is stable, since a client
// may put a FILE_SYNC write first so that no crash keeps the one without the other. The rest share
// an fsync, as a SETATTR does with the WRITE that it follows.
func awaitsFlush(code wire.OpCode) bool {
	return slices.Contains([]wire.OpCode{wire.OpCreate, wire.OpLink, wire.OpOpen, wire.OpRemove, wire.OpRename, wire.OpWrite}, code)
}

func (c *compound) step() wire.Status {
	at := position{wire.DecodeArgs(&c.call.Args), c.index, c.reply.Len()}
	if !at.op.Code().Defined(c.header.Minor) {
		at.op = &wire.Unknown{Op: wire.OpIllegal}
	}
	if awaitsFlush(at.op.Code()) {
		if failed := c.flush(); failed != wire.OK {
			c.index = c.firstChange.index
			return failed
		}
	}
	if c.changes.Empty() {
		c.firstChange = at
	}
	err := c.checkPlace(at.op)
	if err == nil {
		err = c.execute(at.op)
		c.endChanges()
	}
	if refusal, ok := errors.AsType[*clients.Refusal](err); ok {
		c.logRefusal(refusal)
	}
	status := c.statusOf(at.op, err)
	countOperation(at.op, status)
	c.reply.Result(at.op, status)
	switch {
	case c.request == nil || c.index == 0:
	case c.reply.Len() > int(c.request.Channel.MaxResponse):
		return c.fail(at, wire.ErrRepTooBig)
	case c.mustCache && c.reply.Len() > int(c.request.Channel.MaxResponseCached):
		return c.fail(at, wire.ErrRepTooBigToCache)
	}
	return status
}

// fail replaces an operation's result, and drops those after it.
func (c *compound) fail(at position, status wire.Status) wire.Status {
	countOperation(at.op, status)
	c.reply.Truncate(at.offset)
	c.reply.Result(at.op, status)
	return status
}

// checkPlace says whether op may stand where it does (RFC 8881 section 18.46.3).
func (c *compound) checkPlace(op wire.Op) error {
	code := op.Code()
	switch {
	case c.call.Args.Err() != nil:
		return wire.ErrBadXDR
	case code == wire.OpIllegal:
		return wire.ErrOpIllegal
	case c.request != nil && c.request.Retry:
		return wire.ErrRetryUncachedRep
	case c.request != nil && code == wire.OpSequence:
		return wire.ErrSequencePos
	case c.request != nil && code == wire.OpBindConnToSession:
		return wire.ErrNotOnlyOp
	case c.request != nil || code == wire.OpSequence:
		return nil
	}
	switch code {
	case wire.OpExchangeID, wire.OpCreateSession, wire.OpDestroySession, wire.OpDestroyClientID, wire.OpBindConnToSession:
		if c.header.Count > 1 {
			return wire.ErrNotOnlyOp
		}
		return nil
	default:
		return wire.ErrOpNotInSession
	}
}

// execute runs the operations that need no current file, and passes on the rest.
func (c *compound) execute(op wire.Op) (err error) {
	switch op := op.(type) {
	case *wire.Sequence:
		c.request, err = c.clients.Begin(op, c.header.Count, c.call.Size)
		if c.mustCache = op.CacheThis; err == nil {
			c.conn.client.Store(c.request.Client)
		}
		return err
	case *wire.ExchangeID:
		return c.clients.ExchangeID(op)
	case *wire.CreateSession:
		return c.clients.CreateSession(op, c.conn, c.header.Minor)
	case *wire.BindConnToSession:
		return c.clients.Bind(op, c.conn)
	case *wire.DestroySession:
		return c.clients.DestroySession(op.Session)
	case *wire.DestroyClientID:
		return c.clients.DestroyClient(op.ClientID)
	case *wire.ReclaimComplete:
		return c.clients.ReclaimComplete(c.request.Client, op)
	case *wire.TestStateID:
		for _, id := range op.StateIDs {
			op.Res = append(op.Res, c.statusOf(op, c.clients.Test(c.request.Client, id)))
		}
		return nil
	case *wire.FreeStateID:
		return c.clients.Free(c.request.Client, c.current.resolve(op.StateID))
	case *wire.PutRootFH, *wire.PutPubFH:
		return c.setCurrent(c.tree.Root(), nil)
	case *wire.PutFH:
		return c.putFH(op.Handle)
	case *wire.DelegReturn:
		if c.current.handle() == "" {
			return wire.ErrNoFileHandle
		}
		return c.clients.Return(c.request.Client, c.current.resolve(op.StateID), c.current.handle())
	case *wire.RestoreFH:
		return c.current.copyFrom(c.saved)
	case *wire.Unknown:
		return nfs.ErrNotSupp
	}
	if c.current.unopened != "" {
		if err := c.setCurrent(c.tree.Resolve(c.current.unopened)); err != nil {
			return err
		}
	}
	if c.current.file == nil {
		return wire.ErrNoFileHandle
	}
	return c.executeOn(c.current.file, op)
}

// putFH does not look for a file whose delegation is about to be returned. That may have been recalled
// because the file was moved or removed on the disk, and each such return would wait for a walk of the export.
func (c *compound) putFH(h nfs.Handle) error {
	if next := xdr.NewDecoder(c.call.Args.Rest()).Uint32(); wire.OpCode(next) != wire.OpDelegReturn || h == "" {
		return c.setCurrent(c.tree.Resolve(h))
	}
	c.current.file.Release()
	c.current = cursor{stateID: wire.InvalidStateID, unopened: h}
	return nil
}

func (k *cursor) handle() nfs.Handle {
	if k.file == nil {
		return k.unopened
	}
	return k.file.Handle()
}

// setCurrent takes over file, unless there is an error.
func (c *compound) setCurrent(file *export.File, err error) error {
	if err == nil {
		c.current.file.Release()
		c.current = cursor{file: file, stateID: wire.InvalidStateID}
	}
	return err
}

func (k *cursor) copyFrom(other cursor) error {
	if other.file == nil {
		return wire.ErrNoFileHandle
	}
	k.file.Release()
	*k = cursor{file: other.file.Hold(), stateID: other.stateID}
	return nil
}

func (k *cursor) resolve(id wire.StateID) wire.StateID {
	if id == wire.CurrentStateID {
		return k.stateID
	}
	return id
}

// buffer returns up to size bytes for the reply, or fewer if the session has no room for them.
func (c *compound) buffer(size uint32) ([]byte, error) {
	const otherResults = 128
	room := int(c.request.Channel.MaxResponse) - c.reply.Len() - otherResults
	if room <= 0 {
		return nil, wire.ErrRepTooBig
	}
	if size <= maxSmallReply {
		return make([]byte, min(int(size), room)), nil
	}
	if c.buffers == nil {
		if err := c.largeReplies.Acquire(c.ctx, c.request.Client, 1); err != nil {
			return nil, wire.ErrDelay
		}
	}
	buffer := rpc.GetBuffer(min(int(min(size, maxIO)), room))
	c.buffers = append(c.buffers, buffer)
	return buffer.Bytes, nil
}

// keep returns the used part of the latest buffer. Of a mostly empty one it returns a copy,
// or a COMPOUND of many short READs would hold far more memory than its reply.
func (c *compound) keep(used []byte) []byte {
	last := len(c.buffers) - 1
	if last <= 0 || cap(used) <= maxSmallReply || len(used) > len(c.buffers[last].Bytes)/2 {
		return used
	}
	used = bytes.Clone(used)
	c.buffers[last].Release()
	c.buffers = c.buffers[:last]
	return used
}

func (c *compound) releaseBuffers() {
	for _, buffer := range c.buffers {
		buffer.Release()
	}
	if c.buffers != nil {
		c.largeReplies.Release(c.request.Client, 1)
	}
}
