package rpc

import (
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
	// Mutates keeps an interrupt from ending the call once it was sent.
	Mutates bool
	// BeforeSend, if set, runs each time that a connection has been chosen for the call,
	// with no lock held. It may block or change the arguments; its error ends the call.
	BeforeSend func(resend bool) error

	// Sends counts the times that the call may have reached the server. Do only ever adds to it.
	Sends int
}

// stalledWrite is how long a write may block before its caller can give up, which costs the connection.
const stalledWrite = time.Second

var errResend = errors.New("the connection was lost")

// Do sends a call, again under the same xid whenever its connection is lost, until
// it is answered. Otherwise it ends with ctx's cause, ErrClosed, ErrTimeout,
// interrupt.Err or BeforeSend's error.
func (c *Client) Do(ctx context.Context, call *Call) error {
	header := CallHeader{
		XID:     c.xid.Add(1),
		Program: c.config.Program, Version: c.config.Version, Procedure: call.Procedure,
		Flavor: AuthSys, Cred: auth.CredOf(ctx, c.config.Cred),
	}
	e := xdr.NewEncoder(make([]byte, 0, 80))
	header.Encode(e)
	x := exchange{waiter: c.newWaiter(ctx), call: call, xid: header.XID, header: e.Bytes(), replies: make(chan reply, 1)}
	defer x.timer.Stop()

	began, sends := time.Now(), call.Sends
	c.health.callBegan()
	record, err := x.run()
	c.health.callEnded(err != nil && call.Sends > sends)
	if err != nil {
		return err
	}
	defer record.Release()
	if call.Name != "" {
		metrics.RPCs.WithLabelValues(call.Name).Observe(time.Since(began).Seconds())
	}
	d := xdr.NewDecoder(record.Bytes)
	if _, _, err = c.decodeReply(d); err == nil && call.Decode != nil {
		err = call.Decode(d)
	}
	if d.Err() != nil {
		return fmt.Errorf("the reply to %s: %w", call.Name, d.Err())
	}
	return err
}

// exchange is a call on its way.
type exchange struct {
	waiter
	call    *Call
	xid     uint32
	header  []byte
	replies chan reply
	conn    *conn // where it was last sent
}

func (x *exchange) run() (*Buffer, error) {
	for {
		if x.ctx.Err() != nil {
			return nil, context.Cause(x.ctx)
		}
		x.interruptible = !x.call.Mutates || x.call.Sends == 0
		cn, changed := x.client.pick(x.conn)
		if cn == nil {
			if _, err := await(&x.waiter, changed, nil); err != nil {
				return nil, err
			}
			continue
		}
		err := x.send(cn)
		if err == nil {
			var record *Buffer
			if record, err = x.receive(); err == nil {
				return record, nil
			}
		}
		if !errors.Is(err, errResend) {
			return nil, err
		}
	}
}

func (x *exchange) send(cn *conn) error {
	call := x.call
	if call.BeforeSend != nil {
		if err := call.BeforeSend(x.conn != nil); err != nil {
			return err
		}
	}
	if _, err := await(&x.waiter, cn.writing, cn); err != nil {
		return err
	}
	defer func() { cn.writing <- struct{}{} }()
	if !cn.expect(x.xid, x.replies) {
		return errResend
	}
	if x.conn != nil {
		x.client.CountRetry("connection")
	}
	x.conn, x.interruptible = cn, !call.Mutates
	call.Sends++
	if !x.client.config.Soft {
		// The time spent without a connection must not count against the new one.
		x.restartTimer()
	}

	// The write happens here, so that the payload is free once Do returns. If it
	// blocks, another goroutine does the waiting and can break it off.
	written, gaveUp := make(chan struct{}), make(chan error, 1)
	watch := time.AfterFunc(stalledWrite, func() {
		_, err := await(&x.waiter, written, cn)
		if err != nil {
			cn.fail(err)
		}
		gaveUp <- err
	})
	if err := WriteRecord(cn.stream, x.header, call.Args, call.Payload, xdr.Padding(len(call.Payload)), call.Trailer); err != nil {
		cn.fail(err)
	}
	if watch.Stop() {
		return nil
	}
	close(written)
	return <-gaveUp
}

func (x *exchange) receive() (*Buffer, error) {
	r, err := await(&x.waiter, x.replies, x.conn)
	switch {
	case err != nil:
		x.conn.forget(x.xid)
		return nil, err
	case r.record == nil && r.err == nil:
		return nil, errResend
	}
	return r.record, r.err
}
