package wire

import (
	"bytes"
	"testing"

	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// reencodeArgs returns nil for what is not an operation's arguments.
func reencodeArgs(data []byte) []byte {
	d := xdr.NewDecoder(data)
	op := DecodeArgs(d)
	if exchange, ok := op.(*ExchangeID); d.Err() != nil || ok && exchange.Protect != ProtectNone || undecoded(op) {
		return nil
	}
	var m Message
	m.Args(op)
	return m.joined()
}

func undecoded(op Op) bool {
	switch op := op.(type) {
	case *SetAttr:
		return op.Attrs.Undecoded
	case *Create:
		return op.Attrs.Undecoded
	case *Open:
		return op.Attrs.Undecoded
	case *Verify:
		return op.Attrs.Undecoded
	case *NVerify:
		return op.Attrs.Undecoded
	default:
		return false
	}
}

func FuzzArgs(f *testing.F) {
	for _, e := range examples() {
		var m Message
		m.Args(e.op)
		f.Add(m.joined())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if once := reencodeArgs(data); once != nil && !bytes.Equal(reencodeArgs(once), once) {
			t.Errorf("%x does not survive decoding and encoding", once)
		}
	})
}

func FuzzReply(f *testing.F) {
	for _, e := range examples() {
		var m Message
		m.BeginReply("")
		m.Result(&PutFH{}, OK)
		m.Result(e.op, e.status)
		m.EndReply(e.status, 2)
		f.Add(uint8(e.op.Code()), m.joined())
	}
	f.Fuzz(func(t *testing.T, code uint8, data []byte) {
		d, op := xdr.NewDecoder(data), New(OpCode(code))
		done, status := DecodeReply(d, &PutFH{}, op)
		if d.Err() == nil && (status == OK) != (done == 2) {
			t.Errorf("%d operations succeeded with status %d", done, status)
		}
		if listing, ok := op.(*ReadDir); ok {
			entries := 0
			_ = listing.Res.Entries.Each(func(*DirEntry) { entries++ })
			if entries > len(data)/24 {
				t.Errorf("%d bytes held %d entries", len(data), entries)
			}
		}
	})
}

func TestMessageDoesNotCopyData(t *testing.T) {
	var m Message
	data := []byte("hello")
	m.Args(&PutRootFH{})
	before := m.Len()
	m.Args(&Write{Data: data})
	middle := m.Len()
	m.Args(&Write{Data: data})
	if buffers := m.Buffers(); &buffers[1][0] != &data[0] || len(m.joined()) != m.Len() {
		t.Fatalf("the buffers are %x", buffers)
	}
	whole := m.joined()
	for _, n := range []int{middle, before} {
		if m.Truncate(n); !bytes.Equal(m.joined(), whole[:n]) {
			t.Errorf("cut to %d bytes, it is %x", n, m.joined())
		}
	}
}
