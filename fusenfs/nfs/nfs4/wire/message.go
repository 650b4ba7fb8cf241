package wire

import "fusenfs.io/csi/fusenfs/rpc/xdr"

// Message is an encoder that refers to bulk data instead of copying it, so its
// content is Buffers, not Bytes. The zero value is ready to use.
type Message struct {
	xdr.Encoder
	splices           []splice
	statusAt, countAt int
}

// splice is data that belongs before the encoder's byte at.
type splice struct {
	at   int
	data []byte
}

// NewMessage returns a message that appends to buf.
func NewMessage(buf []byte) *Message { return &Message{Encoder: *xdr.NewEncoder(buf)} }

func (m *Message) splice(data []byte) {
	if len(data) > 0 {
		m.splices = append(m.splices, splice{m.Encoder.Len(), data})
	}
}

// Len returns the length of the whole message.
func (m *Message) Len() int {
	n := m.Encoder.Len()
	for _, s := range m.splices {
		n += len(s.data)
	}
	return n
}

// Truncate goes back to a length that Len returned earlier.
func (m *Message) Truncate(n int) {
	for i, s := range m.splices {
		if s.at >= n {
			m.splices = m.splices[:i]
			break
		}
		n -= len(s.data)
	}
	m.Encoder.Truncate(n)
}

// Buffers returns the message in pieces, for a vectored write.
func (m *Message) Buffers() [][]byte {
	buffers := make([][]byte, 0, 2*len(m.splices)+1)
	own, from := m.Bytes(), 0
	for _, s := range m.splices {
		buffers = append(buffers, own[from:s.at], s.data)
		from = s.at
	}
	return append(buffers, own[from:])
}
