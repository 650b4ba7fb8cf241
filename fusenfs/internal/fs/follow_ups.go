package fs

import (
	"sync"
	"sync/atomic"
)

// followUps holds what must wait until the kernel has a request's reply: until
// then a successor process may run the request again.
type followUps struct {
	count atomic.Int32 // spares most replies the lock

	mu        sync.Mutex
	tasks     map[uint64][]func()
	inherited map[uint64]uint64 // the decisions of an earlier process, by request
}

func (u *followUps) add(unique uint64, task func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.tasks == nil {
		u.tasks = map[uint64][]func(){}
	}
	u.tasks[unique] = append(u.tasks[unique], task)
	u.count.Add(1)
}

// adopt takes over the decisions of requests that are about to be replayed.
func (u *followUps) adopt(fs *FS) {
	u.inherited = map[uint64]uint64{}
	for _, r := range fs.records(decisionRecord) {
		if unique := r.get(decisionUnique); fs.kernel.Replayed(unique) {
			u.inherited[unique] = r.get(decisionValue)
			u.add(unique, r.Free)
		} else {
			r.Free()
		}
	}
}

func (c call) afterReply(task func()) {
	if c.unique == 0 {
		task()
	} else {
		c.fs.followUp.add(c.unique, task)
	}
}

// Replied tells the filesystem that the request is answered and will not be replayed.
func (fs *FS) Replied(unique uint64) {
	u := &fs.followUp
	if u.count.Load() == 0 {
		return
	}
	u.mu.Lock()
	tasks := u.tasks[unique]
	delete(u.tasks, unique)
	u.count.Add(-int32(len(tasks)))
	u.mu.Unlock()
	for _, task := range tasks {
		task()
	}
}

// decide notes a choice that a replay of this request could not make again.
func (c call) decide(value uint64) error {
	r, err := c.fs.put(decisionRecord, nil, c.unique, value)
	c.afterReply(r.Free)
	return err
}

// decided returns what an earlier process passed to decide.
func (c call) decided() (uint64, bool) {
	value, ok := c.fs.followUp.inherited[c.unique]
	return value, ok
}
