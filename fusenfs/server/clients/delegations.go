package clients

import (
	"slices"
	"strings"
	"time"

	"fusenfs.io/csi/fusenfs/internal/broadcast"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/server/export"
	"fusenfs.io/csi/fusenfs/server/share"
)

// A read delegation promises that nobody else changes a file, or any of its names, before the holder has
// returned it (RFC 8881 section 10.4). It is granted, then perhaps recalled, and revoked if that goes unanswered.
// A revoked one still holds changes back for trustMargin, and keeps its stateid until the client frees that.

// trustMargin is by when a fusenfs client has stopped going by a delegation that nobody confirms.
const trustMargin = nfs.DelegationTrust * 5 / 4

// delegations is the part of a Table that is about them. Files go by their handles, so that none takes a descriptor.
type delegations struct {
	pool    *share.Pool[*Client]
	watcher *export.Watcher // nil if none are granted
	files   map[nfs.Handle]*fileUse
	watched map[export.Watch]*fileUse
	ended   broadcast.Signal // something has stopped holding changes back
	// contended has the files that were recalled in this lease, and in the one before.
	contended [2]map[nfs.Handle]bool
	holders   holderRoster
}

// fileUse is who may change a regular file, or else who has been promised that nobody does.
type fileUse struct {
	handle  nfs.Handle
	writers int // opens
	changes int // running operations
	granted []*delegation
	watch   export.Watch
}

type delegation struct {
	id                wire.StateID
	client            *Client
	handle            nfs.Handle
	recalled, revoked bool
	selfChanged       bool // its holder has changed the file, and so is about to return it
	overdue           bool // it will be recalled if that does not happen
	recalledAt        time.Time
	sentAt            time.Time // of its first CB_RECALL; zero while that waits its turn
}

// Recalling refuses a change for now. Ended is closed when it is worth another try.
type Recalling struct{ Ended <-chan struct{} }

func (*Recalling) Error() string { return "a delegation of the file is being recalled" }
func (*Recalling) Unwrap() error { return wire.ErrDelay }

// isFusenfs goes by the name. A client that borrows it only gets less time to answer.
func (c *Client) isFusenfs() bool { return strings.HasPrefix(c.owner, "fusenfs") }

func (t *Table) useOf(handle nfs.Handle) *fileUse {
	use := t.delegations.files[handle]
	if use == nil {
		use = &fileUse{handle: handle}
		t.delegations.files[handle] = use
	}
	return use
}

func (t *Table) tidyUse(use *fileUse) {
	if use.writers == 0 && use.changes == 0 && len(use.granted) == 0 {
		delete(t.delegations.files, use.handle)
	}
}

// setAccess changes what an open allows.
func (t *Table) setAccess(open *state, access nfs.Access) {
	if (open.access^access)&nfs.WriteAccess != 0 {
		use := t.useOf(open.file.Handle())
		if use.writers++; access&nfs.WriteAccess == 0 {
			use.writers -= 2
		}
		t.tidyUse(use)
	}
	open.access = access
}

// Delegate completes the result of an OPEN for reading.
func (t *Table) Delegate(c *Client, file *export.File, op *wire.Open) {
	op.Res.DelegateType, op.Res.Why = wire.DelegateNoneExt, wire.WhyResource
	if !t.enrolHolder(c) {
		return
	}
	change := file.ChangeAttr()
	t.mu.Lock()
	defer t.mu.Unlock()
	all, use := &t.delegations, t.useOf(file.Handle())
	defer t.tidyUse(use)
	switch {
	case !t.mayDelegate(c) || !all.holders.listed[c.holderName()]:
		return
	case use.writers+use.changes > 0 || all.contended[0][use.handle] || all.contended[1][use.handle],
		slices.ContainsFunc(use.granted, func(d *delegation) bool { return d.client == c || d.recalled }):
		op.Res.Why = wire.WhyContention
		return
	case len(use.granted) == 0:
		var err error
		if use.watch, err = all.watcher.Add(file, change); err != nil {
			return
		}
		all.watched[use.watch] = use
	}
	d := &delegation{id: wire.StateID{Seq: 1, Other: t.nextStateID()}, client: c, handle: use.handle}
	use.granted, c.delegations[d.id.Other] = append(use.granted, d), d
	all.pool.Add(c, 1)
	op.Res.DelegateType, op.Res.Delegation = wire.DelegateRead, d.id
}

func (t *Table) mayDelegate(c *Client) bool {
	all := &t.delegations
	return all.watcher != nil && !c.dead && !t.grace.active && c.reachable() != nil && all.pool.Allows(c)
}

// ChangeKind says how an operation changes a file.
type ChangeKind int

// The kinds of change.
const (
	Modifies ChangeKind = iota
	Reopens             // for writing, a file that no earlier server can have delegated
)

// BeginChange comes before c changes a file or one of its names, and end after that. While another client
// has a delegation of the file, it recalls that and fails with a *Recalling.
func (t *Table) BeginChange(c *Client, file *export.File, kind ChangeKind) (end func(), err error) {
	if file.Type() != nfs.Regular {
		return func() {}, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	use := t.useOf(file.Handle())
	defer t.tidyUse(use)
	held := kind != Reopens && t.delegations.holders.mayHold(use)
	for _, d := range use.granted {
		if d.client != c {
			held = true
			t.recall(d)
		}
	}
	if held {
		return nil, &Recalling{t.delegations.ended.Next()}
	}
	for _, d := range use.granted {
		d.selfChanged = true
	}
	use.changes++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		use.changes--
		t.tidyUse(use)
	}, nil
}

// changedOnDisk hears of a change after the fact. It cannot tell a holder's own change from a program's on
// the server, so it gives such a holder the time to return the delegation unasked.
func (t *Table) changedOnDisk(watch export.Watch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	uses := t.delegations.watched
	if watch != export.AllWatches {
		uses = map[export.Watch]*fileUse{watch: uses[watch]}
	}
	for _, use := range uses {
		for i := 0; use != nil && i < len(use.granted); i++ {
			if d := use.granted[i]; !d.selfChanged {
				t.recall(d)
			} else if !d.overdue {
				d.overdue = true
				t.after(time.Second, func() { t.sendRecall(d) })
			}
		}
	}
}

// after runs work under t.mu.
func (t *Table) after(delay time.Duration, work func()) {
	time.AfterFunc(delay, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		work()
	})
}

// withdraw ends what d promises.
func (t *Table) withdraw(d *delegation) {
	all := &t.delegations
	use := all.files[d.handle]
	if use == nil || !slices.Contains(use.granted, d) {
		return
	}
	if use.granted = slices.DeleteFunc(use.granted, func(other *delegation) bool { return other == d }); len(use.granted) == 0 {
		if delete(all.watched, use.watch); all.watcher != nil {
			all.watcher.Remove(use.watch)
		}
	}
	t.tidyUse(use)
	all.ended.Raise()
}

func (t *Table) removeDelegation(d *delegation) {
	t.withdraw(d)
	delete(d.client.delegations, d.id.Other)
	t.delegations.pool.Add(d.client, -1)
	if d.revoked {
		d.client.revoked--
	}
}

// findDelegation returns nil and no error if id is no delegation's. An empty handle matches any.
func (c *Client) findDelegation(id wire.StateID, handle nfs.Handle) (*delegation, error) {
	switch d := c.delegations[id.Other]; {
	case d == nil || c.dead:
		return nil, nil
	case id.Seq > 1 || handle != "" && handle != d.handle:
		return nil, wire.ErrBadStateID
	case d.revoked:
		return d, wire.ErrDelegRevoked
	default:
		return d, nil
	}
}

// CheckDelegation says whether c holds that delegation of a file. It asks in order to claim an open, or to return it.
func (t *Table) CheckDelegation(c *Client, id wire.StateID, handle nfs.Handle) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	d, err := c.findDelegation(id, handle)
	if d == nil {
		return wire.ErrBadStateID
	}
	d.noteAnswer()
	return err
}

// Return runs DELEGRETURN.
func (t *Table) Return(c *Client, id wire.StateID, handle nfs.Handle) error {
	if err := t.CheckDelegation(c, id, handle); err != nil {
		return err
	}
	t.freeDelegation(c, id, true)
	return nil
}

// freeDelegation reports whether c had such a delegation. FREE_STATEID takes any that is on its way back.
func (t *Table) freeDelegation(c *Client, id wire.StateID, returned bool) (freed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := c.delegations[id.Other]
	if freed = d != nil && (returned || d.recalled || d.selfChanged); freed {
		d.noteAnswer()
		t.removeDelegation(d)
	}
	return freed
}

// ageContention is part of each Tick.
func (t *Table) ageContention() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ticks++; t.ticks%TicksPerLease == 0 {
		t.delegations.contended = [2]map[nfs.Handle]bool{{}, t.delegations.contended[0]}
	}
}

// WatchDisk recalls the delegations of files that change on the server, until done is closed.
func (t *Table) WatchDisk(done <-chan struct{}) {
	watcher := t.delegations.watcher
	if watcher == nil {
		return
	}
	go func() {
		<-done
		t.mu.Lock()
		t.delegations.watcher = nil
		t.mu.Unlock()
		watcher.Close()
	}()
	watcher.Run(t.changedOnDisk)
}

func (t *Table) startDelegating(tree *export.Tree, grace time.Duration) (err error) {
	t.delegations = delegations{
		pool:  share.NewPool[*Client](t.limits.Delegations),
		files: map[nfs.Handle]*fileUse{}, watched: map[export.Watch]*fileUse{}, contended: [2]map[nfs.Handle]bool{{}, {}},
	}
	if err := t.awaitHolders(tree.Holders(), grace); err != nil || t.limits.Delegations == 0 {
		return err
	}
	if t.delegations.watcher, err = tree.NewWatcher(); err != nil {
		t.log.Warn("granting no delegations, since changes on the disk would go unnoticed; raise fs.inotify.max_user_instances", "error", err)
	}
	return nil
}
