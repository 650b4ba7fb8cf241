package nfstest

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Match picks calls.
type Match func(Call) bool

// Calls matches the named client's calls of the given operations. The empty name stands for any
// client, and no operation for all.
func Calls(client string, ops ...Op) Match {
	return func(call Call) bool {
		return (client == "" || call.Client == client) && (len(ops) == 0 || slices.Contains(ops, call.Op))
	}
}

// Once matches only the first call that m matches.
func (m Match) Once() Match {
	var used atomic.Bool
	return func(call Call) bool { return m(call) && !used.Swap(true) }
}

// OnRequest returns a hook that runs step before a matching call takes effect. If step returns an
// error, the caller gets that and the call has no effect.
func OnRequest(match Match, step func(context.Context) error) Hook {
	return func(ctx context.Context, call Call, execute func() error) error {
		if match(call) {
			if err := step(ctx); err != nil {
				return err
			}
		}
		return execute()
	}
}

// OnReply returns a hook that runs step after a matching call took effect. If step returns an
// error, the caller gets that in place of the reply.
func OnReply(match Match, step func(context.Context) error) Hook {
	return func(ctx context.Context, call Call, execute func() error) error {
		err := execute()
		if match(call) {
			return cmp.Or(step(ctx), err)
		}
		return err
	}
}

// Fail is a step that returns err, which may be ErrLost.
func Fail(err error) func(context.Context) error { return func(context.Context) error { return err } }

// Hold is a step that waits to receive from release. Closing that lets all calls go.
func Hold(release <-chan struct{}) func(context.Context) error {
	return func(ctx context.Context) error { return receive(ctx, release) }
}

// Sleep is time.Sleep for a hook: it returns early, with an error, if ctx ends.
func Sleep(ctx context.Context, d time.Duration) error { return receive(ctx, time.After(d)) }

// Jitter returns a hook that delays each request and each reply by up to maxDelay, and loses the
// given share of the replies. Short delays are the most common, so that one call can be overtaken
// by a whole series of others.
//
// A call's fate depends on the seed and on how many like it came before, not on the order in
// which goroutines happened to run. In a bubble, a seed therefore gives the same schedule again
// as far as the code under test makes the same calls.
func Jitter(seed uint64, maxDelay time.Duration, loss float64) Hook {
	var mu sync.Mutex
	seen := map[Call]int{}
	return func(ctx context.Context, call Call, execute func() error) error {
		// Names are left out, since callers make up random ones.
		like := Call{Client: call.Client, Op: call.Op, Handle: call.Handle, Offset: call.Offset}
		mu.Lock()
		seen[like]++
		random := rand.New(rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, seed, like, seen[like]))))
		mu.Unlock()
		delay := func() error {
			return Sleep(ctx, time.Duration(random.Float64()*float64(maxDelay))>>random.IntN(8))
		}
		if err := delay(); err != nil {
			return err
		}
		err := execute()
		if random.Float64() < loss {
			return ErrLost
		}
		return cmp.Or(delay(), err)
	}
}
