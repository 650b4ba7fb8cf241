package model

import (
	"slices"
	"time"
)

// Fault is something that befalls a node, or the server.
type Fault string

// The faults. The end of Abort and of Unmount is a new mount.
const (
	Restart Fault = "the plugin is killed and resumed"
	Abort   Fault = "the plugin is killed with no holder"
	Unmount Fault = "the volume is unmounted"
	CutOff  Fault = "the node is cut off"
	Slow    Fault = "some of the node's requests are held up"
	Evict   Fault = "the kernel drops its caches"
	Crash   Fault = "the server crashes"
	Fill    Fault = "the share is full"
)

func (r *Runner) inject(fault Fault, node int) (end func()) {
	say := func(text string) { r.record(&Call{Request: Request{Node: node, Op: event, Tag: text}, Start: r.now()}) }
	say(string(fault))
	ending := r.cluster.Inject(fault, node)
	return func() {
		ending()
		say("over: " + string(fault))
	}
}

// suffer goes on making calls through a fault.
func (r *Runner) suffer(fault Fault) {
	a := r.author
	node := a.node()
	switch fault {
	case Unmount:
		r.Remount(node)
		r.Survey(node)
	case Evict:
		r.inject(fault, node)()
	case Fill:
		r.full.Store(true)
		end := r.inject(fault, node)
		for range 3 + a.IntN(6) {
			r.step()
		}
		if slices.Contains(r.config.Faults, Abort) && a.IntN(3) == 0 {
			r.strike(Abort, node)
		}
		end()
		r.full.Store(false)
	case Slow:
		end := r.inject(fault, node)
		if also := pick(a, "", "", Restart, Abort); slices.Contains(r.config.Faults, also) {
			r.strike(also, node)
		} else {
			r.strike("", node)
		}
		end()
	default:
		r.strike(fault, node)
	}
}

// strike has a fault, if any, fall in the middle of a round. Unless the node is back at once, the
// others then go on without it.
func (r *Runner) strike(fault Fault, node int) {
	a, first, end := r.author, r.length(), func() {}
	r.upsets.Add(1)
	defer r.upsets.Add(1)
	wait := r.start(a.round(), node)
	time.Sleep(a.upTo(4 * a.tick))
	r.dead[node].Store(fault == Abort)
	if fault != "" {
		end = r.inject(fault, node)
	}
	wait()
	if fault != Restart && fault != Crash {
		a.nodes = slices.DeleteFunc(allNodes(), func(other int) bool { return other == node })
		for range a.IntN(4) {
			r.step()
			time.Sleep(pick(a, r.config.Pauses...))
		}
		a.nodes = allNodes()
	}
	if fault != Abort {
		end()
		r.await(&r.stranded)
		return
	}
	r.await(&r.stranded)
	r.remounting(node, end)
	r.dead[node].Store(false)
	for _, c := range r.History()[first:] {
		if c.Cut {
			c.End = r.now() + r.config.Late
		}
	}
}
