package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Call is one procedure call. None of its memory is touched after Do returns.
type Call struct {
	Procedure uint32
	// Name labels the latency metric.
	Name string
	// The arguments are Args, Payload, the padding of Payload, and Trailer. Payload is not copied.
	Args, Payload, Trailer []byte
	// Decode, if set, reads the results on the caller's goroutine. It must keep no
	// bytes that alias the decoder's input. Do prefers the decoder's error to Decode's.
	Decode func(*xdr.Decoder) error
	// Keep, if set, is given the memory of a reply that was decoded, and is to release it. Decode may then keep bytes.
	Keep func(*Buffer)
	// Auth, if set, replaces the client's: the calls that make a security context cannot use one.
	Auth auth.Auth
	// Mutates keeps an interrupt from ending the call once it was sent.
	Mutates bool
	// BeforeSend, if set, runs each time that a connection has been chosen for the call,
	// with no lock held. It may block or change the arguments; its error ends the call.
	BeforeSend func(resend bool) error

	// Via, while it is alive, is the connection that the call goes on. SentOn is where it went last.
	Via, SentOn Link

	// Sends counts the times that the call may have reached the server. Do only ever adds to it.
	Sends int
}

// stalledWrite is how long a write may block before its caller can give up, which costs the connection.
const stalledWrite = time.Second

// errAgain ends a try whose connection was lost, or that had to wait and so must choose one afresh.
var errAgain = errors.New("try again")

// Do sends a call, again under the same xid whenever its connection is lost or its Auth
// asks, until it is answered. Otherwise it ends with ctx's cause, ErrClosed, ErrTimeout,
// interrupt.Err, or the error of BeforeSend or the Auth.
func (c *Client) Do(ctx context.Context, call *Call) error {
	ctx, watched := c.Watch(ctx, call.Name, TheServer)
	defer watched.End()
	p := &pendingCall{
		waiter: c.newWaiter(ctx), call: call, auth: cmp.Or(call.Auth, c.config.Auth).Begin(),
		xid: c.xid.Add(1), replies: make(chan reply, 1),
	}
	defer p.timer.Stop()
	defer p.auth.End()
	for attempt := 0; ; attempt++ {
		if err := p.roundTrip(); !errors.Is(err, auth.ErrResend) {
			return err
		}
		if err := c.Pause(ctx, attempt, "credentials"); err != nil {
			return err
		}
	}
}

// pendingCall is a call on its way.
type pendingCall struct {
	waiter
	call    *Call
	auth    auth.Call
	xid     uint32
	header  xdr.Encoder
	space   [80]byte // for header
	replies chan reply
	conn    *conn // where it was last sent
}

// roundTrip gets one reply, and decodes it.
func (p *pendingCall) roundTrip() error {
	c, call := p.client, p.call
	began, sends := time.Now(), call.Sends
	c.health.callBegan()
	record, err := p.try()
	for errors.Is(err, errAgain) {
		record, err = p.try()
	}
	c.health.callEnded(err != nil && call.Sends > sends)
	if err != nil {
		return err
	}
	p.count(time.Since(began), len(record.Bytes))
	d := xdr.NewDecoder(record.Bytes)
	if _, err = c.decodeReply(d, p.auth); err == nil && call.Decode != nil {
		err = call.Decode(d)
	}
	if d.Err() != nil {
		err = fmt.Errorf("the reply to %s: %w", call.Name, d.Err())
	}
	if err == nil && call.Keep != nil {
		call.Keep(record)
	} else {
		record.Release()
	}
	return err
}

func (p *pendingCall) count(took time.Duration, received int) {
	call := p.call
	if call.Name == "" {
		return
	}
	metrics.RPCs.WithLabelValues(call.Name).Observe(took.Seconds())
	if meter := p.client.config.Meter; meter != nil {
		meter.CountCall(call.Name, took, len(p.header.Bytes())+len(call.Args)+len(call.Payload)+len(call.Trailer), received)
	}
}

// try sends the call at most once, and waits for its reply.
func (p *pendingCall) try() (*Buffer, error) {
	if p.ctx.Err() != nil {
		return nil, context.Cause(p.ctx)
	}
	c, call := p.client, p.call
	p.interruptible = !call.Mutates || call.Sends == 0
	cn, changed := c.pick(cmp.Or(p.conn, call.Via.conn))
	if cn == nil {
		return nil, p.againAfter(changed)
	}
	if err := MaySend(p.ctx); err != nil {
		return nil, err
	}
	if call.BeforeSend != nil {
		if err := call.BeforeSend(p.conn != nil); err != nil {
			return nil, err
		}
	}
	// Sealing comes before the turn to write, so that several calls can be encrypted at once.
	p.header = c.startCall(p.space[:0], p.xid, call.Procedure)
	args, held, err := p.auth.Seal(p.ctx, &p.header, auth.Args{Head: call.Args, Payload: call.Payload, Trailer: call.Trailer})
	if err == nil && held != nil {
		err = p.againAfter(held)
	} else if err == nil {
		err = p.send(cn, args)
	}
	if err != nil {
		return nil, err
	}
	r, err := await(&p.waiter, p.replies, cn)
	if err != nil {
		cn.forget(p.xid)
	}
	return r.record, cmp.Or(err, r.err)
}

func (p *pendingCall) againAfter(ready <-chan struct{}) error {
	_, err := await(&p.waiter, ready, nil)
	return cmp.Or(err, errAgain)
}

func (p *pendingCall) send(cn *conn, args auth.Args) error {
	if _, err := await(&p.waiter, cn.writing, cn); err != nil {
		return err
	}
	defer func() { cn.writing <- struct{}{} }()
	if !cn.expect(p.xid, p.replies) {
		return errAgain
	}
	if p.conn != nil && p.conn != cn {
		p.client.CountRetry("connection")
	}
	p.conn, p.interruptible = cn, !p.call.Mutates
	p.call.Sends++
	p.call.SentOn = Link{cn}
	if !p.client.config.Soft {
		// The time spent without a connection must not count against the new one.
		p.restartTimer()
	}

	// The write happens here, so that the payload is free once Do returns. If it
	// blocks, another goroutine does the waiting and can break it off.
	written, gaveUp := make(chan struct{}), make(chan error, 1)
	watch := time.AfterFunc(stalledWrite, func() {
		_, err := await(&p.waiter, written, cn)
		if err != nil {
			cn.fail(err)
		}
		gaveUp <- err
	})
	_ = cn.write(p.header.Bytes(), args.Head, args.Payload, xdr.Padding(len(args.Payload)), args.Trailer) // a failure arrives as the reply
	if watch.Stop() {
		return nil
	}
	close(written)
	return <-gaveUp
}
