package fs

import "syscall"

// A failure is a count of failed delayed writes and the latest one's errno, in one word.
const failureErrnoBits = 16

// fail makes every descriptor report errno once. It needs node.mu.
func (f *file) fail(errno syscall.Errno) {
	count := f.record.get(fileFailure) >> failureErrnoBits
	f.record.set(fileFailure, (count+1)<<failureErrnoBits|uint64(errno))
}

// takeFailure returns the failure that h has not reported yet. It needs node.mu.
func (c call) takeFailure(h *handle) error {
	f := h.file
	failure := f.record.get(fileFailure)
	if failure == h.record.get(handleReported) && !h.lost() {
		return nil
	}
	c.afterReply(func() {
		f.node.mu.Lock()
		defer f.node.mu.Unlock()
		// A close may be that of a child's copy, where nobody looks at the result.
		if !h.record.IsZero() && !c.closing {
			h.record.set(handleReported, failure)
		}
		if !f.record.IsZero() {
			f.record.set(fileReported, failure)
		}
	})
	if h.lost() {
		return syscall.EIO
	}
	return syscall.Errno(failure & (1<<failureErrnoBits - 1))
}
