package steps

import (
	"context"
	"errors"
	"slices"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/nfs/resent"
	"fusenfs.io/csi/fusenfs/rpc/interrupt"
)

// Stopped says whether err is a step's, so that the call itself was not run.
func Stopped(err error) bool { return errors.Is(err, nfs.ErrUnexpected) || firstFailed(err) }

func firstFailed(err error) bool {
	_, failed := errors.AsType[*nfs.FirstError](err)
	return failed
}

// Outcome is check.Outcome for a call with steps. A step that stops the last copy says nothing
// of an earlier one, whose own effect may be what the step met.
func Outcome(ctx context.Context, server nfs.Namespace, p nfs.Piggyback, check resent.Check, err error) (nfs.Entry, error) {
	if !Stopped(err) {
		return check.Outcome(ctx, err)
	}
	if check.Name != "" {
		switch gone, lookErr := isGone(interrupt.With(ctx, nil), server, p, check, err); {
		case lookErr != nil:
			return nfs.Entry{}, lookErr
		case !gone:
			return nfs.Entry{}, err
		}
	}
	found, verdict := check.Outcome(ctx, check.Refusal)
	if errors.Is(verdict, check.Refusal) {
		return nfs.Entry{}, err
	}
	return found, verdict
}

// isGone says whether the name that the call takes away has left the file that it was meant for.
func isGone(ctx context.Context, server nfs.Namespace, p nfs.Piggyback, check resent.Check, stop error) (gone bool, err error) {
	at := slices.IndexFunc(p.Expect, func(e nfs.Expectation) bool { return e.Dir == check.Dir && e.Name == check.Name })
	switch {
	case at >= 0:
		_, err = Check(ctx, server, p.Expect[at])
	case firstFailed(stop) || slices.ContainsFunc(p.Expect, func(e nfs.Expectation) bool { return e.Name != "" }):
		_, err = server.Lookup(ctx, check.Dir, check.Name)
	default:
		return true, nil // The file itself has gone.
	}
	if errors.Is(err, nfs.ErrUnexpected) || isRefusal(err) {
		return true, nil
	}
	return false, err
}
