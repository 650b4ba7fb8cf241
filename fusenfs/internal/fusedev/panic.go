package fusedev

import (
	"encoding/binary"

	"github.com/hanwen/go-fuse/v2/fuse"

	"fusenfs.io/csi/fusenfs/state"
)

// maxPanics is how many processes one request may end. The second starts with empty caches,
// which may be a cure. More would only make the kubelet wait longer before each restart.
const maxPanics = 2

// repanic undoes go-fuse's recovery. A handler that panicked may have left a mutex locked or a
// cache half changed, whereas the resumable state is whole wherever its process ends.
func repanic(cause any) fuse.Status { panic(cause) }

// dispatch runs a request's handler. It records a panic, which then goes on to end the process.
// Counting replays instead would fail a request that had merely waited through several kills.
func (c *Conn) dispatch(r header, reply [][]byte) (int, fuse.Status) {
	defer func() {
		if cause := recover(); cause != nil {
			_, err := c.config.State.Put(panicKind, binary.NativeEndian.AppendUint64(nil, r.unique()))
			c.config.Log.Error("a FUSE handler panicked, so this process exits",
				"operation", operationName(r.opcode()), "recorded", err == nil)
			panic(cause)
		}
	}()
	return c.server.HandleRequest([][]byte{r}, reply)
}

func panickedOn(record state.Record) (unique uint64) { return record.Word(0).Load() }
