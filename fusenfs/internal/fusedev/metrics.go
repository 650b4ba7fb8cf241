package fusedev

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/metrics"
)

var operationNames = [...]string{
	1: "LOOKUP", 2: "FORGET", 3: "GETATTR", 4: "SETATTR", 5: "READLINK", 6: "SYMLINK", 8: "MKNOD",
	9: "MKDIR", 10: "UNLINK", 11: "RMDIR", 12: "RENAME", 13: "LINK", 14: "OPEN", 15: "READ",
	16: "WRITE", 17: "STATFS", 18: "RELEASE", 20: "FSYNC", 21: "SETXATTR", 22: "GETXATTR",
	23: "LISTXATTR", 24: "REMOVEXATTR", 25: "FLUSH", 27: "OPENDIR", 28: "READDIR", 29: "RELEASEDIR",
	30: "FSYNCDIR", 31: "GETLK", 32: "SETLK", 33: "SETLKW", 34: "ACCESS", 35: "CREATE",
	36: "INTERRUPT", 39: "IOCTL", 40: "POLL", 42: "BATCH_FORGET", 43: "FALLOCATE", 44: "READDIRPLUS",
	45: "RENAME2", 46: "LSEEK", 47: "COPY_FILE_RANGE", 50: "SYNCFS", 51: "TMPFILE", 52: "STATX",
}

func operationName(opcode uint32) string {
	if int(opcode) < len(operationNames) && operationNames[opcode] != "" {
		return operationNames[opcode]
	}
	return "OTHER"
}

// latencies saves a look-up by label on each request. The last one is for opcodes past the known ones.
var latencies = func() (byOpcode [len(operationNames) + 1]func() prometheus.Observer) {
	for opcode := range byOpcode {
		byOpcode[opcode] = sync.OnceValue(func() prometheus.Observer {
			return metrics.FUSEOperations.WithLabelValues(operationName(uint32(opcode)))
		})
	}
	return byOpcode
}()

// uncounted is the kind of requests that no program waits for, or that are not implemented.
const uncounted metrics.Operation = -1

// kinds says, by opcode, what a request counts as for its volume.
var kinds = func() (byOpcode [len(operationNames) + 1]metrics.Operation) {
	for opcode := range byOpcode {
		switch operationName(uint32(opcode)) {
		case "READ":
			byOpcode[opcode] = metrics.Read
		case "WRITE":
			byOpcode[opcode] = metrics.Write
		case "FSYNC", "FSYNCDIR", "FLUSH":
			byOpcode[opcode] = metrics.Sync
		case "LOOKUP", "GETATTR", "STATX", "ACCESS", "READLINK", "STATFS", "GETXATTR", "LISTXATTR", "LSEEK", "OPEN", "OPENDIR", "READDIR", "READDIRPLUS":
			byOpcode[opcode] = metrics.Lookup
		case "CREATE", "MKNOD", "MKDIR", "SYMLINK", "LINK", "UNLINK", "RMDIR", "RENAME", "RENAME2", "SETATTR", "SETXATTR", "REMOVEXATTR", "FALLOCATE", "COPY_FILE_RANGE":
			byOpcode[opcode] = metrics.Change
		case "GETLK", "SETLK", "SETLKW":
			byOpcode[opcode] = metrics.Lock
		default:
			byOpcode[opcode] = uncounted
		}
	}
	return byOpcode
}()

func (c *Conn) observe(opcode uint32, reply [][]byte, took time.Duration) {
	index := min(int(opcode), len(operationNames))
	latencies[index]().Observe(took.Seconds())
	if len(reply) == 0 || opcode == opInterrupt {
		return
	}
	errno, bytes := errnoOf(reply[0]), header(reply[0]).size()-outHeaderSize
	if errno != 0 {
		metrics.FUSEErrors.WithLabelValues(operationName(opcode), unix.ErrnoName(errno)).Inc()
	} else if opcode == opWrite {
		bytes = int(binary.NativeEndian.Uint32(reply[0][outHeaderSize:]))
	}
	if kinds[index] != uncounted {
		c.config.Meter.CountOperation(kinds[index], took, bytes, errno)
	}
}
