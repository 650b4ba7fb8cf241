package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/test/lab"
)

// scene is a directory with the files "old" and "journal", for one call with steps.
type scene struct {
	*mount
	dir          nfs.Handle
	old, journal nfs.Entry
}

func (m *mount) newScene(name string) *scene {
	m.t.Helper()
	s := &scene{mount: m, dir: m.make(name, directory).Handle}
	s.old, s.journal = s.add("old"), s.add("journal")
	return s
}

// add leaves the file open, so that no CLOSE comes into a count.
func (s *scene) add(name string) nfs.Entry {
	s.t.Helper()
	created, err := s.Create(s.ctx, s.dir, name, nfs.SetAttr{Mode: new(uint32(0o666))})
	lab.Check(s.t, err)
	return created.Entry
}

func (s *scene) expecting(name string, file nfs.Entry) nfs.Expectation {
	return nfs.Expectation{Dir: s.dir, Name: name, File: file.Handle, FileID: file.Attr.FileID}
}

func (s *scene) first(text string) *nfs.FirstWrite {
	return &nfs.FirstWrite{File: s.journal.Handle, Data: []byte(text)}
}

// allSteps holds a firm expectation about "old", and a First.
func (s *scene) allSteps(text string) nfs.Piggyback {
	return nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old)}, First: s.first(text)}
}

func (s *scene) expectJournal(want string) {
	s.t.Helper()
	s.expectContents(nfs.File{Handle: s.journal.Handle}, want)
}

// idOf returns the id of the file that has a name, or zero.
func (s *scene) idOf(name string) uint64 {
	s.t.Helper()
	found, err := s.Lookup(s.ctx, s.dir, name)
	if !errors.Is(err, nfs.ErrNoEnt) {
		lab.Check(s.t, err)
	}
	return found.Attr.FileID
}

// stale returns a file that has been removed. A later one may well take its id.
func (s *scene) stale() nfs.Entry {
	s.t.Helper()
	gone, err := s.Make(s.ctx, s.dir, "gone", directory)
	lab.Check(s.t, err)
	_, err = s.RemoveDir(s.ctx, s.dir, "gone")
	lab.Check(s.t, err)
	return gone.Entry
}

// carrier is a call that takes steps.
type carrier struct {
	name  string
	keyed bool
	run   func(context.Context, *scene) error
	ran   func(*scene) bool // nil if the call leaves no trace
}

func madeNew(s *scene) bool { return s.idOf("new") != 0 }

var carriers = []carrier{
	{"Create", true, func(ctx context.Context, s *scene) error {
		created, err := s.Create(ctx, s.dir, "new", directory.Set)
		if err == nil && (created.Open == 0 || created.Attr.Type != nfs.Regular) {
			return fmt.Errorf("the new file is %+v", created)
		}
		return err
	}, madeNew},
	{"Make", true, func(ctx context.Context, s *scene) error {
		_, err := s.Make(ctx, s.dir, "new", directory)
		return err
	}, madeNew},
	{"Remove", true, func(ctx context.Context, s *scene) error {
		_, err := s.Remove(ctx, s.dir, "old")
		return err
	}, func(s *scene) bool { return s.idOf("old") == 0 }},
	{"Rename", true, func(ctx context.Context, s *scene) error {
		_, _, err := s.Rename(ctx, s.dir, "old", s.dir, "new")
		return err
	}, madeNew},
	{"Open", false, func(ctx context.Context, s *scene) error {
		_, attr, err := s.Open(ctx, nfs.File{Handle: s.old.Handle}, nfs.ReadAccess)
		if err == nil && attr.FileID != s.old.Attr.FileID {
			return fmt.Errorf("the open file is %+v", attr)
		}
		return err
	}, nil},
	{"Write", false, func(ctx context.Context, s *scene) error {
		_, err := s.Write(ctx, nfs.File{Handle: s.old.Handle}, nfs.Write{Data: []byte("seven b"), Stable: true})
		return err
	}, func(s *scene) bool {
		buf := make([]byte, 8)
		n, _, err := s.Read(s.ctx, nfs.File{Handle: s.old.Handle}, 0, buf)
		lab.Check(s.t, err)
		return string(buf[:n]) == "seven b"
	}},
}

func (c carrier) expectRan(s *scene, want bool) {
	s.t.Helper()
	if c.ran != nil {
		expect(s.t, c.name+" having run", c.ran(s), want)
	}
}

func testStepsThatSucceed(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	m := site.dial(t)
	for _, c := range carriers {
		for name, steps := range map[string]struct {
			add   func(*scene, *nfs.Piggyback)
			onV3  int // the calls that the steps cost
			first string
		}{
			"First":  {onV3: 1, first: "entry"},
			"a name": {add: func(s *scene, p *nfs.Piggyback) { p.Expect = append(p.Expect, s.expecting("old", s.old)) }, onV3: 1},
			"no name and First": {add: func(s *scene, p *nfs.Piggyback) {
				p.Expect = append(p.Expect, s.expecting("", s.old))
			}, onV3: 2, first: "entry"},
			"IfFree": {add: func(s *scene, p *nfs.Piggyback) {
				p.Expect = append(p.Expect, s.expecting("journal", s.journal))
				p.Expect[0].IfFree = true
			}},
		} {
			what := c.name + " with " + name
			s, p, calls := m.newScene(what), nfs.Piggyback{}, 1
			if steps.first != "" {
				p.First = s.first(steps.first)
			}
			if steps.add != nil {
				steps.add(s, &p)
			}
			if site.version == "3" && what != "Open with a name" {
				calls += steps.onV3
			}
			proxy.TakeCounts()
			lab.Check(t, c.run(nfs.WithPiggyback(m.ctx, p), s))
			expect(t, "the number of calls for "+what, proxy.TakeCounts().Total(), calls)
			expect(t, "Done of "+what, p.First == nil || p.First.Done, true)
			s.expectJournal(steps.first)
			c.expectRan(s, true)
		}
	}
}

// The key is the same throughout, so no failure may be kept as its outcome.
func testUnmetExpectations(t *testing.T, site site) {
	m := site.dial(t)
	for i, c := range carriers {
		s, ctx := m.newScene(c.name), nfs.WithKey(m.ctx, uint64(i+1))
		stale := s.stale()
		heir := s.add("heir")
		stale.Attr.FileID = heir.Attr.FileID
		unmet := map[string]nfs.Expectation{
			"another file":          s.expecting("journal", s.old),
			"no file":               s.expecting("missing", s.old),
			"a name that is taken":  {Dir: s.dir, Name: "journal"},
			"a file that is gone":   s.expecting("", stale),
			"a file id used again":  s.expecting("heir", stale),
			"a handle's other file": {File: s.old.Handle, FileID: heir.Attr.FileID},
			"a stale directory":     {Dir: stale.Handle, Name: "old", File: s.old.Handle, FileID: s.old.Attr.FileID},
		}
		if !m.Info().StepsApart() {
			e := unmet["another file"]
			e.IfFree = true
			unmet["IfFree"] = e
		}
		for what, e := range unmet {
			for _, first := range []*nfs.FirstWrite{nil, s.first("never")} {
				p := nfs.Piggyback{Expect: []nfs.Expectation{e}, First: first}
				lab.ExpectError(t, c.name+" with "+what, c.run(nfs.WithPiggyback(ctx, p), s), nfs.ErrUnexpected)
				expect(t, "Done", first != nil && first.Done, false)
			}
		}
		s.expectJournal("")
		c.expectRan(s, false)
		m.resume()
		lab.Check(t, c.run(nfs.WithPiggyback(ctx, s.allSteps("entry")), s))
		c.expectRan(s, true)

		p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("heir", stale)}}
		_, _, err := m.Open(nfs.WithPiggyback(m.ctx, p), nfs.File{Handle: stale.Handle}, nfs.ReadAccess)
		lab.ExpectError(t, "opening a file whose id is used again", err, nfs.ErrUnexpected)
	}
}

func testFailedFirstWrite(t *testing.T, site site) {
	m := site.dial(t)
	for i, c := range carriers {
		s, ctx := m.newScene(c.name), nfs.WithKey(m.ctx, uint64(i+1))
		p := s.allSteps("entry")
		p.First.File = s.dir
		err := c.run(nfs.WithPiggyback(ctx, p), s)
		failed, ok := errors.AsType[*nfs.FirstError](err)
		if !ok || p.First.Done {
			t.Fatalf("%s gave %v, and Done is %v", c.name, err, p.First.Done)
		}
		lab.ExpectError(t, "writing a directory", failed.Err, nfs.ErrIsDir, nfs.ErrInval)
		expect(t, "the errno", nfs.Errno(err), nfs.Errno(failed.Err))
		c.expectRan(s, false)
		lab.Check(t, c.run(nfs.WithPiggyback(ctx, s.allSteps("entry")), s))
		c.expectRan(s, true)
	}

	s := m.newScene("refused")
	p := s.allSteps("entry")
	_, err := m.Make(nfs.WithPiggyback(m.ctx, p), s.dir, "old", directory)
	lab.ExpectError(t, "a call that fails after First", err, nfs.ErrExist)
	expect(t, "Done", p.First.Done, true)
}

func testPeek(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	s := site.dial(t).newScene("peek")
	lab.Check(t, s.write(nfs.File{Handle: s.journal.Handle}, "0123456789"))
	stale, open := s.stale(), nfs.File{Handle: s.old.Handle}
	for _, c := range []struct {
		file   nfs.Handle
		offset uint64
		want   string // empty for a failure
	}{
		{s.journal.Handle, 1, "12345"},
		{s.journal.Handle, 8, "89\x00\x00\x00"},
		{s.journal.Handle, 99, "\x00\x00\x00\x00\x00"},
		{stale.Handle, 0, ""},
		{s.dir, 0, ""},
	} {
		for _, f := range []nfs.File{{Handle: s.old.Handle}, open} {
			peek := &nfs.Peek{File: c.file, Offset: c.offset, Data: []byte("dirty")}
			p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old)}, Peek: peek}
			proxy.TakeCounts()
			var err error
			open, _, err = s.Open(nfs.WithPiggyback(s.ctx, p), f, nfs.ReadAccess)
			lab.Check(t, err)
			expect(t, "the number of calls", proxy.TakeCounts().Total(), 1)
			if expect(t, "Done", peek.Done, c.want != "" && site.version != "3"); peek.Done {
				expect(t, "what was read", string(peek.Data), c.want)
			}
		}
	}
}

func testContents(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	s := site.dial(t).newScene("contents")
	text := string(lab.Data(1, 20_000)) // more than a server's reply cache takes
	lab.Check(t, s.write(nfs.File{Handle: s.old.Handle}, text))
	for _, limit := range []int{5, 32 << 10} {
		contents := &nfs.Contents{Limit: limit}
		p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old)}, Contents: contents}
		proxy.TakeCounts()
		_, _, err := s.Open(nfs.WithPiggyback(s.ctx, p), nfs.File{Handle: s.old.Handle}, nfs.ReadAccess)
		lab.Check(t, err)
		expect(t, "a call of its own", proxy.TakeCounts().Total() > 1, site.version == "3")
		expect(t, "Unordered", contents.Unordered, site.version == "3")
		expect(t, "the start of the file was read", contents.Done && string(contents.Data) == text[:min(limit, len(text))], true)
	}
}

// Linux 6.12 garbles a second READ in a COMPOUND, and 6.1 does if the head of its result lies across the end of a page.
func testContentsAndPeek(t *testing.T, site site) {
	s := site.dial(t).newScene("contents")
	record := string(lab.Data(2, 32))
	lab.Check(t, s.write(nfs.File{Handle: s.journal.Handle}, record))
	var f nfs.File
	for size := 8192 - 102; size < 8192; size += 4 {
		text := string(lab.Data(byte(size), size))
		lab.Check(t, s.write(nfs.File{Handle: s.old.Handle}, text))
		contents, peek := &nfs.Contents{Limit: 8192}, &nfs.Peek{File: s.journal.Handle, Data: make([]byte, len(record))}
		p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("old", s.old)}, Contents: contents, Peek: peek}
		if f.Open != 0 {
			s.Close(f) // so that more results follow those of the reads
		}
		var err error
		if f, _, err = s.Open(nfs.WithPiggyback(s.ctx, p), nfs.File{Handle: s.old.Handle}, nfs.ReadAccess); err != nil || string(contents.Data) != text || peek.Done && string(peek.Data) != record {
			t.Errorf("an open of %d bytes read other data, or failed: %v", size, err)
		}
	}
}

// Linux's server stores the wrong bytes for a WRITE whose data starts past the first page of its request.
func testTwoWrites(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	s := site.dial(t).newScene("two-writes")
	const record, longestTogether = 32, 2048
	sizes := [][2]int{{1, 1}, {33, 4097}, {longestTogether - 1, 8191}, {4096, 1}, {5001, 5001}, {64 << 10, 16}}
	for _, size := range []int{1, 2, 3, 4, 4095, 4096, 4097, 8193, 65535, 128<<10 + 1, s.Info().MaxWrite} {
		sizes = append(sizes, [2]int{record, size})
	}
	// Whatever the size of the headers, each of the two ends on both sides of the first page's end.
	step := 131
	if lab.Long() {
		step = 3
	}
	for size := 3400; size < 4096; size += step {
		sizes = append(sizes, [2]int{record, size}, [2]int{size, 1001})
	}
	for i, size := range sizes {
		first, second := lab.Data(byte(i), size[0]), lab.Data(byte(i+1), size[1])
		p := nfs.Piggyback{Expect: []nfs.Expectation{s.expecting("", s.old)}, First: s.first(string(first))}
		proxy.TakeCounts()
		_, err := s.Write(nfs.WithPiggyback(s.ctx, p), nfs.File{Handle: s.old.Handle}, nfs.Write{Data: second, Stable: true})
		lab.Check(t, err)
		if calls := proxy.TakeCounts().Total(); calls > 1 && site.version != "3" && size[0] <= longestTogether && size[1] < s.Info().MaxWrite {
			t.Errorf("writes of %d bytes took %d calls", size, calls)
		}
		for h, want := range map[nfs.Handle][]byte{s.journal.Handle: first, s.old.Handle: second} {
			got := make([]byte, len(want))
			if n, _, err := s.Read(s.ctx, nfs.File{Handle: h}, 0, got); err != nil || !bytes.Equal(got[:n], want) {
				t.Errorf("of writes of %d bytes, that of %d stored other data: %v", size, len(want), err)
			}
		}
	}
}

// The names follow the data, so the sizes move them across the end of a page of the reply.
func testXattrsWithOpen(t *testing.T, site site) {
	s := site.dial(t).newScene("xattrs")
	var want []string
	add := func(name string) {
		if want = append(want, name); s.Info().Xattrs {
			lab.Check(t, s.SetXattr(s.ctx, s.old.Handle, name, nil, nfs.XattrCreate))
		}
	}
	open := func(p nfs.Piggyback) (listed bool) {
		p.Expect, p.Xattrs = []nfs.Expectation{s.expecting("old", s.old)}, &nfs.XattrNames{Limit: 128}
		_, _, err := s.Open(nfs.WithPiggyback(s.ctx, p), nfs.File{Handle: s.old.Handle}, nfs.ReadAccess)
		lab.Check(t, err)
		if slices.Sort(p.Xattrs.Names); p.Xattrs.Done && !slices.Equal(p.Xattrs.Names, want) {
			t.Errorf("an open listed %q, want %q", p.Xattrs.Names, want)
		}
		return p.Xattrs.Done
	}
	expect(t, "no names are listed", open(nfs.Piggyback{}), s.Info().Xattrs)
	add("colour")
	add("shape")
	peek := &nfs.Peek{File: s.journal.Handle, Data: make([]byte, 32)}
	expect(t, "names are listed after a Peek", open(nfs.Piggyback{Peek: peek}), s.Info().Xattrs)
	for size := 4096 - 54; size <= 4096+2; size += 4 {
		text, contents := string(lab.Data(byte(size), size)), &nfs.Contents{Limit: 8192}
		lab.Check(t, s.write(nfs.File{Handle: s.old.Handle}, text))
		expect(t, "names are listed after Contents", open(nfs.Piggyback{Contents: contents}), s.Info().Xattrs)
		expect(t, "the file was read", string(contents.Data) == text, true)
	}
	for i := range 20 {
		add(fmt.Sprintf("x%02d", i))
		open(nfs.Piggyback{})
	}
	expect(t, "more names than the limit are listed", open(nfs.Piggyback{}), false)
}

func testFollowUp(t *testing.T, site site) {
	site, proxy := site.proxied(t)
	s := site.dial(t).newScene("follow-up")
	write := func(file nfs.Entry, text string) *nfs.FollowUp {
		followUp := &nfs.FollowUp{File: file.Handle, Set: nfs.SetAttr{Mode: new(uint32(0o640))}}
		exists := s.expecting("", s.old)
		exists.IfFree = true
		ctx := nfs.WithPiggyback(s.ctx, nfs.Piggyback{Expect: []nfs.Expectation{exists}, FollowUp: followUp})
		proxy.TakeCounts()
		_, err := s.Write(ctx, nfs.File{Handle: s.journal.Handle}, nfs.Write{Data: []byte(text), Stable: true})
		lab.Check(t, err)
		expect(t, "the number of calls", proxy.TakeCounts().Total(), 1)
		s.expectJournal(text)
		return followUp
	}
	expect(t, "Done for a file that has gone", write(s.stale(), "one").Done, false)
	followUp := write(s.old, "two")
	if expect(t, "Done", followUp.Done, !s.Info().StepsApart()); followUp.Done {
		now, err := s.GetAttr(s.ctx, s.old.Handle)
		lab.Check(t, err)
		expect(t, "the mode", now.Mode, 0o640)
		expect(t, "the attributes", followUp.Attr, now)
	}
}
