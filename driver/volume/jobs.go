package volume

import (
	"context"
	"strings"
	"sync"
	"time"
)

const (
	// replyMargin lets the caller hear "still at work" before its own deadline passes, even on
	// a busy machine: csi-snapshotter would report a missed deadline as the snapshot's failure.
	replyMargin = 5 * time.Second
	// failureMemory is twice the longest pause between the sidecars' retries.
	failureMemory = 10 * time.Minute
)

// task describes work that outlives the call that starts it.
type task struct {
	action   string // in words, such as "creating"
	request  string // calls with the same action and request wait for one job
	writes   string // the directory that no other job may use meanwhile, nor write above or below
	reads    string // the directory that no other job may write meanwhile, if any
	sourceID string // the id of what is copied, if anything
}

type job struct {
	task
	began  time.Time
	done   chan struct{}
	marker Marker // set, like err, before done is closed
	err    error
}

// jobs runs tasks in the background and hands their outcome to whichever call asks next.
type jobs struct {
	mu      sync.Mutex
	running map[*job]bool
	failed  map[task]*job // failures that no call has heard of
}

// run starts work unless it is under way, and waits for as long as ctx allows.
func (js *jobs) run(ctx context.Context, t task, work func(context.Context) (Marker, error)) (Marker, error) {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(replyMargin, time.Until(deadline)/4)))
		defer cancel()
	}
	for {
		j := js.start(context.WithoutCancel(ctx), t, work)
		select {
		case <-j.done:
		case <-ctx.Done():
			return Marker{}, ErrBusy.Errorf("still %s %s; the work goes on in the background", j.action, j.writes)
		}
		if j.task == t {
			js.forget(j)
			return j.marker, j.err
		}
	}
}

// start returns the task's job, or another job that must end first.
func (js *jobs) start(ctx context.Context, t task, work func(context.Context) (Marker, error)) *job {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.failed[t]; j != nil {
		return j
	}
	for j := range js.running {
		if within(j.writes, t.writes) || within(t.writes, j.writes) || j.writes == t.reads || j.reads == t.writes {
			return j
		}
	}
	j := &job{task: t, began: time.Now(), done: make(chan struct{})}
	js.running[j] = true
	go func() {
		j.marker, j.err = work(ctx)
		js.finish(j)
	}()
	return j
}

// copyTo returns the job that is copying to a directory, or nil.
func (js *jobs) copyTo(directory string) *job {
	js.mu.Lock()
	defer js.mu.Unlock()
	for j := range js.running {
		if j.writes == directory && j.reads != "" {
			return j
		}
	}
	return nil
}

// within reports whether directory is outer or lies below it.
func within(directory, outer string) bool {
	return strings.HasPrefix(directory+"/", strings.TrimSuffix(outer, "/")+"/")
}

// finish keeps a failure, or else a long job that always fails would only ever be
// reported as running. Success needs no memory: a repeat finds the work done.
func (js *jobs) finish(j *job) {
	js.mu.Lock()
	defer js.mu.Unlock()
	delete(js.running, j)
	if j.err != nil {
		js.failed[j.task] = j
		time.AfterFunc(failureMemory, func() { js.forget(j) })
	}
	close(j.done)
}

func (js *jobs) forget(j *job) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.failed[j.task] == j {
		delete(js.failed, j.task)
	}
}
