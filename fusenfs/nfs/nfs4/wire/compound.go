// Package wire encodes and decodes NFSv4.1 (RFC 8881), the parts of NFSv4.2
// (RFC 7862) that fusenfs uses, and extended attributes (RFC 8276).
//
// Each operation is one struct: its fields are the arguments, and its Res field
// is the result. A client fills in the arguments, calls [Message.Call] and passes
// the same operations to [DecodeReply]. A server calls [DecodeCallHeader], and then
// for each operation [DecodeArgs], fills in Res and calls [Message.Result].
//
// Decoded byte slices alias the input, and a [Message] refers to file data without
// copying it. Every length is checked against the input before it is used.
package wire

import "fusenfs.io/csi/fusenfs/rpc/xdr"

// The RPC program, its version and its procedures.
const (
	Program      = 100003
	Version      = 4
	ProcNull     = 0
	ProcCompound = 1
)

// Limits on what is decoded.
const (
	MaxOpaque = 1024 // NFS4_OPAQUE_LIMIT: owners and tags
	MaxName   = 4096 // names and symlink targets; a server sets its own, lower limit
	MaxData   = 1<<31 - 4
)

// Op is one operation of a COMPOUND.
type Op interface {
	Code() OpCode
	args(Codec)
	result(Codec)
}

// failer is an operation whose result has a body even when it fails.
type failer interface {
	failure(Codec, Status)
}

type (
	noArgs   struct{}
	noResult struct{}
)

func (noArgs) args(Codec)     {}
func (noResult) result(Codec) {}

// CallHeader is what precedes the operations of a COMPOUND.
type CallHeader struct {
	Tag   string
	Minor uint32
	Count uint32 // as the sender claims it
}

// Call appends the arguments of a COMPOUND.
func (m *Message) Call(minor uint32, ops ...Op) {
	m.String("")
	m.Uint32(minor)
	m.Uint32(uint32(len(ops)))
	for _, op := range ops {
		m.Args(op)
	}
}

// Args appends one operation's number and arguments.
func (m *Message) Args(op Op) {
	m.Uint32(uint32(op.Code()))
	op.args(Codec{out: m})
}

// DecodeCallHeader reads the start of a COMPOUND's arguments.
func DecodeCallHeader(d *xdr.Decoder) CallHeader {
	return CallHeader{Tag: d.String(MaxOpaque), Minor: d.Uint32(), Count: d.Uint32()}
}

// DecodeArgs reads the next operation. One that this package lacks comes back as
// *Unknown, and nothing after it can be read. The caller checks d.Err.
func DecodeArgs(d *xdr.Decoder) Op {
	op := New(OpCode(d.Uint32()))
	op.args(Codec{in: d})
	return op
}

// BeginReply appends the start of a COMPOUND's result, which EndReply completes.
func (m *Message) BeginReply(tag string) {
	m.statusAt = m.Encoder.Len()
	m.Uint32(0)
	m.String(tag)
	m.countAt = m.Encoder.Len()
	m.Uint32(0)
}

// EndReply sets the status of the COMPOUND and the number of its results.
func (m *Message) EndReply(status Status, count int) {
	m.PatchUint32(m.statusAt, uint32(status))
	m.PatchUint32(m.countAt, uint32(count))
}

// Result appends one operation's number, its status and what goes with that status.
func (m *Message) Result(op Op, status Status) {
	m.Uint32(uint32(op.Code()))
	m.Uint32(uint32(status))
	codeResult(Codec{out: m}, op, status)
}

// DecodeReply reads a COMPOUND's result into the Res fields of ops. The first done
// operations succeeded. Unless status is OK, ops[done] exists and failed with it.
// The caller checks d.Err.
func DecodeReply(d *xdr.Decoder, ops ...Op) (done int, status Status) {
	overall := Status(d.Uint32())
	d.Opaque(MaxOpaque)
	count := d.Count(len(ops), 8)
	for ; done < count; done++ {
		code, status := OpCode(d.Uint32()), Status(d.Uint32())
		switch {
		case code == ops[done].Code():
			codeResult(Codec{in: d}, ops[done], status)
		case code != OpIllegal || status == OK:
			d.Failf("a result of %v answers %v", code, ops[done].Code())
		}
		if status != OK || d.Err() != nil {
			return done, status
		}
	}
	if (overall == OK) != (done == len(ops)) {
		d.Failf("%d of %d operations succeeded, yet the status is %d", done, len(ops), uint32(overall))
	}
	return done, overall
}

// DecodeFirstStatus reads no more of a COMPOUND's result than the status of its first operation.
func DecodeFirstStatus(d *xdr.Decoder) Status {
	overall := Status(d.Uint32())
	if d.Opaque(MaxOpaque); d.Uint32() == 0 {
		return overall
	}
	d.Uint32()
	return Status(d.Uint32())
}

func codeResult(c Codec, op Op, status Status) {
	if status == OK {
		op.result(c)
	} else if op, ok := op.(failer); ok {
		op.failure(c, status)
	}
}
