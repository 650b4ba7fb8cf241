package server

import (
	"errors"
	"time"

	"fusenfs.io/csi/fusenfs/server/clients"
	"fusenfs.io/csi/fusenfs/server/export"
)

// recallWait is how long an operation waits for delegations to come back, before its client is told to try
// again. It is short, since the operation keeps one of its connection's workers from other clients' returns.
const recallWait = 250 * time.Millisecond

// changing keeps file from being delegated until the running operation ends, or fails if it is delegated.
func (c *compound) changing(file *export.File, kind clients.ChangeKind) error {
	end, err := c.clients.BeginChange(c.request.Client, file, kind)
	if err == nil {
		c.changesToEnd = append(c.changesToEnd, end)
	}
	return err
}

// mayChange is changing with a wait for recalls.
func (c *compound) mayChange(file *export.File, kind clients.ChangeKind) error {
	return c.despiteRecalls(func() error { return c.changing(file, kind) })
}

// mayOpenToWrite never fails for a file that the OPEN has made, since the repeat would find the name taken.
// Whoever was given a delegation of it in that moment is recalled, and the first write waits for that.
func (c *compound) mayOpenToWrite(file *export.File, created, reclaim bool) error {
	switch {
	case created:
		_ = c.changing(file, clients.Reopens)
		return nil
	case reclaim:
		return c.mayChange(file, clients.Reopens)
	}
	return c.mayChange(file, clients.Modifies)
}

// guardName is the export.Guard of a removal or a rename.
func (c *compound) guardName(file *export.File) error { return c.changing(file, clients.Modifies) }

// despiteRecalls repeats an attempt that has done nothing for the sake of a delegation.
func (c *compound) despiteRecalls(attempt func() error) error {
	var timeout <-chan time.Time
	for {
		err := attempt()
		recalling, ok := errors.AsType[*clients.Recalling](err)
		if !ok {
			return err
		}
		if timeout == nil {
			timeout = time.After(recallWait)
		}
		select {
		case <-recalling.Ended:
		case <-timeout:
			return err
		case <-c.ctx.Done():
			return err
		}
	}
}

func (c *compound) endChanges() {
	for _, end := range c.changesToEnd {
		end()
	}
	c.changesToEnd = nil
}
