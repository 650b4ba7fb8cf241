package rpc

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// The toy flavor has the shape of RPCSEC_GSS with privacy (RFC 2203): a context that a call makes,
// a sequence number for each send, a window, checksums of the header and the reply, and wrapped bodies.
const (
	toyFlavor       = 6
	procMakeContext = 99
	contextProblem  = AuthError(14)
)

var errTampered = errors.New("the reply fails its checksum")

func word(v uint32) []byte { return binary.BigEndian.AppendUint32(nil, v) }

func checksum(data []byte) []byte {
	mac := hmac.New(sha256.New, []byte("key"))
	mac.Write(data)
	return mac.Sum(nil)
}

func invert(data []byte) []byte {
	for i := range data {
		data[i] ^= 0xff
	}
	return data
}

func wrap(sequence uint32, body ...[]byte) []byte {
	plain := slices.Concat(word(sequence), bytes.Join(body, nil))
	return invert(append(checksum(plain), plain...))
}

func unwrap(sequence uint32, wrapped []byte) ([]byte, error) {
	sum, plain := invert(wrapped)[:sha256.Size], wrapped[sha256.Size:]
	if !hmac.Equal(sum, checksum(plain)) || !bytes.HasPrefix(plain, word(sequence)) {
		return nil, errTampered
	}
	return plain[4:], nil
}

type toyAuth struct {
	client *Client
	window int
	held   atomic.Int32 // the times that the window held a send back

	mu       sync.Mutex
	context  uint32 // zero while there is none
	making   bool
	sequence uint32
	inFlight int
	changed  chan struct{}
}

type toyCall struct {
	*toyAuth
	sent []uint32
}

func (a *toyAuth) Begin() auth.Call { return &toyCall{toyAuth: a} }

func (a *toyAuth) change(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *toyAuth) makeContext() {
	_ = a.client.Do(context.Background(), &Call{Procedure: procMakeContext, Auth: &auth.Plain{}, Decode: func(d *xdr.Decoder) error {
		a.change(func() { a.context, a.making = d.Uint32(), false })
		return nil
	}})
}

func (c *toyCall) Seal(_ context.Context, header *xdr.Encoder, args auth.Args) (auth.Args, <-chan struct{}, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.context == 0:
		if !c.making {
			c.making = true
			go c.makeContext()
		}
		return args, c.changed, nil
	case c.sent == nil && c.inFlight == c.window:
		c.held.Add(1)
		return args, c.changed, nil
	case c.sent == nil:
		c.inFlight++
	}
	c.sequence++
	c.sent = append(c.sent, c.sequence)
	header.Words(toyFlavor, 8, c.context, c.sequence)
	sum := checksum(header.Bytes())
	header.Uint32(toyFlavor)
	header.Opaque(sum)
	return auth.Args{Head: wrap(c.sequence, args.Head, args.Payload, xdr.Padding(len(args.Payload)), args.Trailer)}, nil, nil
}

func (c *toyCall) Verify(reply auth.Reply) ([]byte, error) {
	if AuthError(reply.Rejection) == contextProblem {
		c.change(func() { c.context = 0 })
		return nil, auth.ErrResend
	}
	i := slices.IndexFunc(c.sent, func(sequence uint32) bool { return hmac.Equal(reply.Verifier, checksum(word(sequence))) })
	switch {
	case i < 0 || reply.Flavor != toyFlavor:
		return nil, errTampered
	case !reply.Ran:
		return nil, nil
	}
	return unwrap(c.sent[i], reply.Results)
}

func (c *toyCall) End() {
	if c.sent != nil {
		c.change(func() { c.inFlight-- })
	}
}

// toySend is one send, as the server checked and unwrapped it.
type toySend struct {
	testCall
	context, sequence uint32
}

// echo returns the reply that carries the arguments back.
func (s toySend) echo() []byte {
	var e xdr.Encoder
	e.Words(s.XID, messageReply, replyAccepted, toyFlavor)
	e.Opaque(checksum(word(s.sequence)))
	e.Uint32(0)
	e.Fixed(wrap(s.sequence, s.args))
	return e.Bytes()
}

// dialToy starts a server that sends what answer returns, or hangs up on nil.
func dialToy(t *testing.T, window int, answer func(toySend) []byte) (*Client, *toyAuth) {
	var contexts atomic.Uint32
	var seen sync.Map
	config := startServer(t, nil, func(c testCall) {
		if c.Procedure == procMakeContext {
			c.reply(word(contexts.Add(1)))
			return
		}
		d := xdr.NewDecoder(c.record[32:])
		s := toySend{testCall: c, context: d.Uint32(), sequence: d.Uint32()}
		if d.Uint32(); !hmac.Equal(d.Opaque(auth.MaxBody), checksum(c.record[:40])) {
			t.Error("the checksum does not cover the header")
		}
		if _, replayed := seen.LoadOrStore(s.sequence, true); replayed {
			t.Errorf("sequence number %d came twice", s.sequence)
		}
		if bytes.Contains(c.record, []byte("args")) {
			t.Error("the arguments came in the clear")
		}
		var err error
		if s.args, err = unwrap(s.sequence, c.args); err != nil {
			t.Error(err)
		}
		if reply := answer(s); reply == nil {
			c.conn.Close()
		} else {
			_ = WriteRecord(c.conn, reply)
		}
	}).config()
	toy := &toyAuth{window: window, changed: make(chan struct{})}
	config.Auth = toy
	toy.client = dial(t, config)
	return toy.client, toy
}

func TestResendIsSealedAnewAndMayGetAnEarlierSendsReply(t *testing.T) {
	t.Parallel()
	sends := make(chan toySend, 2)
	var cached atomic.Pointer[[]byte]
	c, _ := dialToy(t, 1, func(s toySend) []byte {
		if sends <- s; cached.CompareAndSwap(nil, new(s.echo())) {
			return nil
		}
		return *cached.Load()
	})
	check(t, roundTrip(t.Context(), c, 1, 100001))
	if first, second := <-sends, <-sends; first.XID != second.XID || second.sequence != first.sequence+1 {
		t.Errorf("xids %d and %d had the sequence numbers %d and %d", first.XID, second.XID, first.sequence, second.sequence)
	}
}

func TestTamperedRepliesAreRefused(t *testing.T) {
	t.Parallel()
	var previous []byte
	c, toy := dialToy(t, 1, func(s toySend) []byte {
		reply := s.echo()
		switch s.Procedure {
		case 1:
			previous = reply
		case 2: // the verifier
			reply[20] ^= 1
		case 3: // the results
			reply[len(reply)-1] ^= 1
		case 4: // another call's reply
			reply = append(word(s.XID), previous[4:]...)
		case 5: // a refusal with no verifier
			reply = encodeRefusal(s.XID, GarbageArguments)
		}
		return reply
	})
	for procedure := uint32(2); procedure <= 5; procedure++ {
		check(t, roundTrip(t.Context(), c, 1, 1))
		expectError(t, c.Do(t.Context(), &Call{Procedure: procedure, Decode: func(*xdr.Decoder) error {
			t.Errorf("reply %d reached its caller", procedure)
			return nil
		}}), errTampered)
	}
	if toy.inFlight != 0 {
		t.Errorf("%d calls never ended", toy.inFlight)
	}
}

func TestCallIsSentAgainUnderANewContext(t *testing.T) {
	t.Parallel()
	xids := make(chan uint32, 2)
	c, _ := dialToy(t, 1, func(s toySend) []byte {
		if xids <- s.XID; s.context == 1 {
			return encodeRefusal(s.XID, contextProblem)
		}
		return s.echo()
	})
	check(t, roundTrip(t.Context(), c, 1, 1))
	if first, second := <-xids, <-xids; first != second || c.Generation() != 1 {
		t.Errorf("the xids were %d and %d, in generation %d", first, second, c.Generation())
	}
}

func TestWindowHoldsSendsBack(t *testing.T) {
	t.Parallel()
	arrived, release := make(chan struct{}, 8), make(chan struct{})
	c, toy := dialToy(t, 1, func(s toySend) []byte {
		arrived <- struct{}{}
		<-release
		return s.echo()
	})
	var group errgroup.Group
	for i := range cap(arrived) {
		group.Go(func() error { return roundTrip(t.Context(), c, i, i) })
	}
	<-arrived
	eventually(t, "the other calls are held back", func() bool { return int(toy.held.Load()) == cap(arrived)-1 })

	// A mutation that is held back was never sent, so an interrupt may end it.
	unsent := &Call{Procedure: 1, Mutates: true}
	expectError(t, c.Do(interrupted(t.Context()), unsent), interrupt.Err)
	if unsent.Sends != 0 {
		t.Errorf("sent %d times", unsent.Sends)
	}
	close(release)
	check(t, group.Wait())
}

func TestSysPassesThePayloadOn(t *testing.T) {
	payload := make([]byte, 8)
	sealed, wait, err := (&auth.Plain{Flavor: auth.Sys}).Begin().Seal(t.Context(), &xdr.Encoder{}, auth.Args{Payload: payload})
	if check(t, err); wait != nil || &sealed.Payload[0] != &payload[0] {
		t.Error("the payload was held back or copied")
	}
}
