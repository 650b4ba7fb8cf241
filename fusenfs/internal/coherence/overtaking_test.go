package coherence

import "testing"

const pageSize = uint64(4096)

func TestWhichPagesOfAWriteAReadMayHaveOvertaken(t *testing.T) {
	const writer, other = 1, 2
	p := pageSize
	all, partial := Span{0, 4 * p}, Span{p + 5, 2*p + 5}
	for name, c := range map[string]struct {
		read             servedRead
		written          Span
		extends, dropped bool
		unlocked, last   Span
	}{
		"whole pages":           {read: servedRead{Span{p, 4 * p}, other, 20}, written: Span{0, 2 * p}, unlocked: Span{p, 2 * p}},
		"no drop is known":      {read: servedRead{all, other, 20}, written: partial, unlocked: Span{p + 5, 2 * p}},
		"a drop is known":       {servedRead{all, other, 20}, partial, false, true, Span{p + 5, 2 * p}, Span{2 * p, 2*p + 5}},
		"the read page is gone": {servedRead{all, other, 5}, partial, false, true, Span{p + 5, 2 * p}, Span{}},
		"the end of one page":   {servedRead{all, other, 20}, Span{5, p}, false, true, Span{}, Span{5, p}},
		"past the end":          {servedRead{all, other, 20}, Span{0, p}, true, true, Span{}, Span{0, p}},
		"the writer's own read": {read: servedRead{all, writer, 20}, written: partial, dropped: true},
		"an adjacent read":      {read: servedRead{Span{0, p}, other, 20}, written: Span{p, 2 * p}, dropped: true},
	} {
		reads := recentReads{hasDropped: c.dropped, goneBefore: 10}
		reads.add(c.read)
		if unlocked, last := reads.suspects(c.written, c.extends, writer, pageSize); unlocked != c.unlocked || last != c.last {
			t.Errorf("%s: got %v and %v, want %v and %v", name, unlocked, last, c.unlocked, c.last)
		}
		if unlocked, last := reads.suspects(c.written, c.extends, writer, pageSize); !unlocked.join(last).IsEmpty() {
			t.Errorf("%s: the read counts against the next write too", name)
		}
	}
}

// Such a read can take as long as the server does, which the wait for a last page would not cover.
func TestLastPageIsNotTheWritersWhileItIsBeingRead(t *testing.T) {
	const writer, other = 1, 2
	read, written := servedRead{Span{0, pageSize}, other, 20}, Span{5, 10}
	var reads recentReads
	reads.begin(read)
	if unlocked, last := reads.suspects(written, false, writer, pageSize); unlocked != written || !last.IsEmpty() {
		t.Errorf("during the read: got %v and %v", unlocked, last)
	}
	reads.end(read.Span)
	reads.begin(read)
	reads.end(read.Span)
	if unlocked, _ := reads.suspects(written, false, writer, pageSize); !unlocked.IsEmpty() {
		t.Errorf("after the read: got %v", unlocked)
	}
}

func TestReadsOfUnknownThreadsCountHoweverMany(t *testing.T) {
	const pages = 3 * rememberedReads
	var reads recentReads
	for page := range uint64(pages) {
		reads.add(servedRead{Span: Span{page * pageSize, (page + 1) * pageSize}, at: 1})
	}
	written := Span{0, pages * pageSize}
	if got, _ := reads.suspects(written, false, 0, pageSize); got != written {
		t.Errorf("got %v, want all of the write", got)
	}
}
