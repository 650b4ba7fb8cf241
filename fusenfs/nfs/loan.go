package nfs

import (
	"context"

	"fusenfs.io/csi/fusenfs/rpc"
)

// Loan is what one READ brought, in the memory in which it arrived.
type Loan struct {
	Data   []byte
	EOF    bool
	Memory *rpc.Buffer // nil if it is the garbage collector's
}

// Return gives the memory back. Nothing may refer to Data afterwards.
func (l Loan) Return() {
	if l.Memory != nil {
		l.Memory.Release()
	}
}

// Fill is a Client's Read, made of its Borrow.
func Fill(ctx context.Context, c Client, f File, offset uint64, buf []byte) (n int, eof bool, err error) {
	for n < len(buf) && !eof {
		loan, err := c.Borrow(ctx, f, offset+uint64(n), len(buf)-n)
		if err != nil {
			return 0, false, err
		}
		n, eof = n+copy(buf[n:], loan.Data), loan.EOF
		loan.Return()
	}
	return n, eof, nil
}
