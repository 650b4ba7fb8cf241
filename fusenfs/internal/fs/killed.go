package fs

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"
)

// untilKilled returns a call that gives up if its caller is killed during an outage. The
// kernel's interrupt does not say which signal came, and a dying process sends none for
// its last closes. Without this it could not exit, and the kubelet would never unpublish.
func (c call) untilKilled() (call, context.CancelFunc) {
	ctx, cancel := context.WithCancel(c.ctx)
	if pid, client := c.caller.Pid, c.fs.client; pid != 0 { // zero: outside our pid namespace
		watch := time.AfterFunc(outagePoll, func() {
			for ; ctx.Err() == nil; time.Sleep(outagePoll) {
				if client.Outage() != nil && isKilled(pid) {
					cancel()
				}
			}
		})
		c.ctx = ctx
		return c, func() { watch.Stop(); cancel() }
	}
	return c, cancel
}

// isKilled reports whether a thread has a fatal signal pending, or is exiting because of one.
func isKilled(pid uint32) bool {
	// Positions in /proc/PID/stat after the name, and the flag PF_SIGNALED.
	const flagsField, pendingField, signaled = 6, 28, 0x400
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= pendingField {
		return false
	}
	flags, _ := strconv.ParseUint(string(fields[flagsField]), 10, 64)
	pending, _ := strconv.ParseUint(string(fields[pendingField]), 10, 64)
	return flags&signaled != 0 || pending&(1<<(syscall.SIGKILL-1)) != 0
}
