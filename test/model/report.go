package model

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Violation is a call that no order of the others explains.
type Violation struct {
	// Rule is the likeliest: 3 if a cache would explain the call, 2 if only an older state would, and else 1.
	Rule  int
	Call  *Call
	trial *trial
}

// String says what was expected, and why.
func (v Violation) String() string {
	var b strings.Builder
	c, t := v.Call, v.trial
	fmt.Fprintf(&b, "rule %d is broken by\n%v\nIt could also have ended with:", v.Rule, c)
	for _, errno := range t.errnos {
		fmt.Fprint(&b, " ", strings.TrimSpace(unix.ErrnoName(errno)+map[bool]string{true: "ok"}[errno == 0]))
	}
	return b.String() + t.background()
}

// background shows a call's files, the calls that changed them or were cut short, and the latest on their names.
func (t *trial) background() string {
	room := 20
	var b strings.Builder
	var onFiles set[*Call]
	c := t.Call
	paths := slices.DeleteFunc([]string{c.Path, c.To}, func(p string) bool { return p == "" })
	for _, p := range paths {
		for _, f := range existing(t.filesAt(c, p, t.lately)) {
			o := t.owners(f, t.now, c)
			fmt.Fprintf(&b, "\n%s was lately %s %d %q, now with uid %d, gid %d and mode %04o", p, typeNames[f.fileType], f.ino, f.content, o.uid, o.gid, o.mode)
			onFiles.add(f.calls...)
		}
	}
	var related []*Call
	for _, other := range slices.Backward(t.history) {
		if other.Start > c.End {
			continue
		}
		near := slices.ContainsFunc([]string{other.Path, other.To}, func(p string) bool {
			return p != "" && (slices.Contains(paths, p) || p == path.Dir(c.Path) || c.Op == List && path.Dir(p) == c.Path)
		})
		if onFiles.has(other) || other.Cut {
			related = append(related, other)
		} else if room > 0 && (near || other.Path == "" || other.span().overlaps(c.span())) {
			related, room = append(related, other), room-1
		}
	}
	for _, other := range slices.Backward(related) {
		fmt.Fprintf(&b, "\n%v", other)
	}
	return b.String()
}

// Verify checks a history, and fails the test with the first violation of each rule.
func Verify(t testing.TB, history []*Call) {
	t.Helper()
	var reported set[int]
	for _, v := range Check(history) {
		if reported.add(v.Rule) {
			t.Error(v)
		}
	}
}

// Tally counts calls by their kind and outcome.
type Tally map[string]int

// Add counts a history's calls, and returns how many it has.
func (tally Tally) Add(history []*Call) (calls int) {
	for _, c := range history {
		if c.Op != event && c.Op != mounted {
			tally[strings.TrimSpace(string(c.Op)+" "+unix.ErrnoName(c.Errno))]++
			calls++
		}
		if c.Op == Create && c.Errno == 0 && c.Full && !c.Moved {
			tally["data refused"]++
		}
	}
	return calls
}

// ExpectVariety fails the test if a kind of call never succeeded, or no open was ever refused:
// such histories would pass and show little.
func (tally Tally) ExpectVariety(t testing.TB) {
	t.Helper()
	for _, kind := range []Op{Create, Open, OpenOrCreate, Mkdir, Symlink, Link, Rename, Unlink, Chmod, Chown, Stat, List, Open + " EACCES"} {
		if tally[string(kind)] == 0 {
			t.Errorf("no call was a %q: %v", kind, tally)
		}
	}
}
