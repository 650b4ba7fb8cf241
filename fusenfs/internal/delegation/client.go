// Package delegation spares the filesystem its calls about files that the server has promised will not change.
//
// Client wraps an nfs.Client. It asks for a read delegation with each open for reading, and while that
// holds it answers Open, Lookup and GetAttr of the file itself. Those answers are what the server's would
// be, so nothing above this package knows of delegations, and no cache time depends on them.
//
// An emulated chown ends with a SETATTR of the file, which the server holds back until the delegation is
// returned. An Open that is answered here leaves its Peek undone, as on NFSv3, so the filesystem takes the
// record from a page that is newer than the file's ctime. If the chown's node dies during the recall, the
// ctime never moves. So the first Open after a recall is sure to carry its Peek.
//
// This file answers calls, changes.go ends delegations for this client's own changes, table.go keeps
// and bounds them, and ahead.go fetches the next files of a directory.
//
// Lock order: Client.mu, then the budget's or those of the wrapped client. It is never held across a call.
package delegation

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"fusenfs.io/csi/fusenfs/internal/budget"
	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc/auth"
)

// Client is an nfs.Client.
type Client struct {
	nfs.Client
	life       context.Context // ends the background work
	room, data *budget.Account
	fetching   chan struct{} // has a token for each fetch that is under way

	mu        sync.Mutex
	files     map[key]*file
	count     int
	changing  map[key]backOff // files and names that are not asked for
	refusals  int             // in a row
	refusedAt time.Time
	lastSet   nfs.Handle // the file whose attributes we set last
	lastSetAt time.Time
	sweeps    []*sweep // the latest last
	wellUsed  bool     // the last sweep went on to use what was fetched for it
}

// New wraps client until life ends. account is the volume's for budget.Data.
func New(life context.Context, client nfs.Client, account *budget.Account) *Client {
	c := &Client{
		Client: client, life: life, room: account.Of(budget.Delegations), data: account,
		fetching: make(chan struct{}, mostFetches), files: map[key]*file{}, changing: map[key]backOff{},
	}
	go c.keepTidy()
	return c
}

func (c *Client) find(k key) *file {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.files[k]
}

// held returns the file with that key, if it is delegated and the server's word on that is recent. It does not wait
// for a fetch: a server can take long over an OPEN or a READ, as of a file on tape, and answer a GETATTR at once.
func (c *Client) held(ctx context.Context, k key, fits func(*file) bool) (*file, error) {
	f := c.find(k)
	if f == nil || !fits(f) {
		return nil, nil
	}
	state := c.use(f)
	if state == nfs.Unconfirmed {
		if err := f.granted.Confirm(ctx); err != nil {
			if _, refused := errors.AsType[nfs.Status](err); !refused || errors.Is(err, nfs.ErrTimeout) {
				return nil, err
			}
		}
		state = c.use(f)
	}
	if state != nfs.Confirmed {
		return nil, nil
	}
	return f, nil
}

// GetAttr is for anyone, as it is on a server.
func (c *Client) GetAttr(ctx context.Context, h nfs.Handle) (nfs.Attr, error) {
	switch f, err := c.held(ctx, byHandle(h), func(*file) bool { return true }); {
	case err != nil:
		return nfs.Attr{}, err
	case f != nil:
		return f.attr, nil
	}
	return c.Client.GetAttr(ctx, h)
}

// Lookup answers only the user whom the server has let look the name up.
func (c *Client) Lookup(ctx context.Context, dir nfs.Handle, name string) (nfs.Entry, error) {
	cred := credOf(ctx)
	fits := func(f *file) bool { return f.Name == name && f.cred.UID == cred.UID && f.cred.GID == cred.GID }
	switch f, err := c.held(ctx, byName(dir, name), fits); {
	case err != nil:
		return nfs.Entry{}, err
	case f != nil:
		return nfs.Entry{Handle: f.File, Attr: f.attr}, nil
	}
	return c.Client.Lookup(ctx, dir, name)
}

// Open answers only the user whom the server has let open the file, since it may know of an ACL.
func (c *Client) Open(ctx context.Context, target nfs.File, access nfs.Access) (_ nfs.File, _ nfs.Attr, err error) {
	if access != nfs.ReadAccess {
		return c.openToWrite(ctx, target, access)
	}
	steps, bare := nfs.TakePiggyback(ctx)
	cred := credOf(ctx)
	fits := func(f *file) bool {
		return sameCred(f.cred, cred) && steps.First == nil && !slices.ContainsFunc(steps.Expect, f.mayDifferFrom)
	}
	if f := c.find(byHandle(target.Handle)); f != nil && f.fetched != nil && fits(f) {
		if err := c.awaitFetch(bare, f); err != nil {
			return nfs.File{}, nfs.Attr{}, err
		}
	}
	f, err := c.held(bare, byHandle(target.Handle), fits)
	if err != nil {
		return nfs.File{}, nfs.Attr{}, err
	}
	if f != nil {
		if opened, ok := f.granted.Open(bare, target); ok {
			c.deliver(f, steps.Contents)
			return opened, f.attr, nil
		}
	}
	if steps.Peek != nil && c.takeRecall(target.Handle) {
		steps.Contents = nil // an open has room for one read
		ctx = nfs.WithPiggyback(bare, steps)
		defer func() {
			if err != nil {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.markRecalled(target.Handle, true) // for the next try
			}
		}()
	}
	if target.Open != 0 || len(steps.Expect) != 1 || steps.Expect[0].Name == "" {
		return c.Client.Open(ctx, target, access)
	}
	c.mu.Lock()
	f = c.add(steps.Expect[0], cred, false)
	c.mu.Unlock()
	if f == nil {
		return c.Client.Open(ctx, target, access)
	}
	opened, attr, err := c.ask(bare, f, steps)
	c.noteOpen(f, steps.Contents != nil)
	return opened, attr, err
}

// ask opens a file that has just been added to the table, which keeps it if it is delegated.
func (c *Client) ask(ctx context.Context, f *file, steps nfs.Piggyback) (nfs.File, nfs.Attr, error) {
	steps.Delegate = &nfs.Delegate{}
	opened, attr, err := c.Client.Open(nfs.WithPiggyback(ctx, steps), nfs.File{Handle: f.File}, nfs.ReadAccess)
	c.settle(f, steps.Delegate.Granted, attr, err)
	return opened, attr, err
}

// mayDifferFrom reports whether only the server can check an expectation.
func (f *file) mayDifferFrom(e nfs.Expectation) bool {
	return e.File != f.File || e.FileID != f.FileID || e.Name != "" && (e.Dir != f.Dir || e.Name != f.Name)
}

// ownCred stands for the client's own identity.
var ownCred = auth.Cred{UID: nfs.UnknownID, GID: nfs.UnknownID}

func credOf(ctx context.Context) auth.Cred { return auth.CredOf(ctx, ownCred) }

func sameCred(a, b auth.Cred) bool {
	return a.UID == b.UID && a.GID == b.GID && slices.Equal(a.Groups, b.Groups)
}
