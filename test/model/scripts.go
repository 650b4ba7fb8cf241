package model

import (
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"syscall"
	"time"
)

// script is what one program does, a call at a time. A round is scripts that run at once.
type script struct {
	delay    time.Duration
	requests []Request
}

// author writes the scripts.
type author struct {
	*rand.Rand
	tick    time.Duration   // about as long as a call takes
	nodes   []int           // that can be used
	taken   map[string]bool // a guess, which makes most calls succeed
	tags    int
	planted []Planted // that no round has changed yet
}

func pick[T any](a *author, choices ...T) T { return choices[a.IntN(len(choices))] }

func (a *author) upTo(limit time.Duration) time.Duration {
	return time.Duration(a.Int64N(int64(limit)))
}

func (a *author) node() int { return pick(a, a.nodes...) }

var madeDirs = []string{"dir0", "dir1", sticky + "/dir2"}

// focus returns a few paths, so that a round's calls meet.
func (a *author) focus() (paths []string) {
	dir := pick(a, ".", ".", sticky, sticky, shared, pick(a, madeDirs...), pick(a, madeDirs...))
	name := func() string { return pick(a, "a", "b", "c") }
	paths = []string{path.Join(dir, name()), path.Join(dir, name())}
	if paths[0] == paths[1] || a.IntN(3) == 0 {
		paths = append(paths, path.Join(pick(a, ".", sticky, shared, pick(a, madeDirs...)), "e"))
	}
	if a.IntN(12) == 0 {
		paths = append(paths, pick(a, PlantedFiles()...).Path)
	}
	return paths
}

func (a *author) fileMode() uint32 {
	return pick(a, 0o600, 0o600, 0o640, 0o644, 0o660, 0o666, 0o400|a.Uint32N(0o400))
}

func (a *author) dirMode() uint32 {
	return pick[uint32](a, 0o777, 0o777, 0o1777, 0o1777, 0o775, 0o755, 0o700)
}

// request fills in the arguments at random.
func (a *author) request(node int, user User, op Op, p string) Request {
	r := Request{Node: node, User: user, Op: op, Path: p}
	switch op {
	case Create, OpenOrCreate, Symlink:
		a.tags++
		r.Mode, r.Write, r.Tag = a.fileMode(), true, fmt.Sprint("t", a.tags)
	case Open:
		r.Write = a.IntN(4) == 0
	case Mkdir:
		r.Mode = a.dirMode()
	case Chmod:
		if r.Mode = a.fileMode(); isDirName(p) {
			r.Mode = a.dirMode()
		}
		if isDirName(p) && user.UID == 0 && a.IntN(2) == 0 { // others may lose the bit without being told
			r.Mode |= syscall.S_ISGID
		}
	case Chown:
		uid, gid := pick(a, Users...).UID, pick(a, pick(a, Users...).GID, sharedGroup, fsGroups[0])
		r.Owner = pick(a, Owner{UID: uid, GID: gid}, Owner{UID: uid, GID: Keep}, Owner{UID: Keep, GID: gid})
	}
	if (op == Create || op == Open) && a.IntN(4) == 0 {
		r.Hold = a.upTo(4 * a.tick)
	}
	return r
}

func (a *author) move(node int, user User, op Op, from, to string) Request {
	return Request{Node: node, User: user, Op: op, Path: from, To: to}
}

// anyCall returns a call on one of the paths, or on its directory.
func (a *author) anyCall(node int, paths []string) Request {
	user, p := pick(a, Users...), pick(a, paths...)
	op := pick(a, Open, Open, Open, Open, Open, Stat, Stat, Chmod, Chmod, Chown, Chown, Unlink, Unlink, Rename, Rename, Link, Create, OpenOrCreate)
	if dir := path.Dir(p); set[string](madeDirs).has(dir) && (!a.taken[dir] || a.IntN(4) == 0) {
		if p, paths, op = dir, madeDirs, pick(a, Stat, Chmod, Chown, Rename, Rmdir, Mkdir); !a.taken[dir] {
			op = Mkdir
		}
	} else if !a.taken[p] && a.IntN(4) > 0 {
		op = pick(a, Create, Create, Create, Create, OpenOrCreate, Symlink)
	}
	if dir := path.Dir(p); op == OpenOrCreate && dir != "." && dir != shared {
		op = Create // in a sticky directory the outcome would depend on fs.protected_regular
	}
	if op == Chown && a.IntN(4) > 0 || op == Chmod && a.IntN(2) == 0 {
		user = Users[0]
	}
	r := a.request(node, user, op, p)
	if op == Rename || op == Link {
		for r.To = p; r.To == p; {
			r.To = pick(a, paths...)
		}
		// Only a rename of a file is likely to succeed on a name that is taken.
		if free := slices.IndexFunc(paths, func(to string) bool { return to != p && !a.taken[to] }); free >= 0 && (op == Link || isDirName(p)) {
			r.To = paths[free]
		}
	}
	a.note(&Call{Request: r})
	return r
}

// note improves the guess of which names are taken.
func (a *author) note(c *Call) {
	switch {
	case c.Errno == syscall.ENOENT && c.makes():
		a.taken[path.Dir(c.Path)], a.taken[c.Path] = false, false
	case c.Errno == syscall.ENOENT, c.Errno == 0 && (c.Op == Unlink || c.Op == Rmdir):
		a.taken[c.Path] = false
	case c.Errno == 0 && c.To != "":
		a.taken[c.Path], a.taken[c.To] = c.Op == Link, true
	default:
		a.taken[c.Path] = c.Errno == 0 || c.Errno == syscall.EEXIST || !c.makes()
	}
}

func (a *author) round() []script {
	return pick(a, a.turns, a.turns, a.turns, a.race, a.race, a.race, a.pounce, a.pounce, a.fields, a.replace, a.rotate, a.alias, a.clear)()
}

// turns has each call start as soon as another node's has returned, while the caches are warm.
func (a *author) turns() []script {
	var s script
	for paths, n := a.focus(), 4+a.IntN(10); n > 0; n-- {
		s.requests = append(s.requests, a.anyCall(a.node(), paths))
	}
	return []script{s}
}

func (a *author) race() (round []script) {
	for paths, n := a.focus(), 2+a.IntN(3); n > 0; n-- {
		s, node := script{delay: a.upTo(2 * a.tick)}, a.node()
		for range 1 + a.IntN(3) {
			s.requests = append(s.requests, a.anyCall(node, paths))
		}
		round = append(round, s)
	}
	return round
}

// pounce has the other nodes use a name in the instant that it appears.
func (a *author) pounce() []script {
	p, maker, ops := a.focus()[0], a.node(), []Op{Open, Open, Stat, Chmod, Chown}
	removal, making := Unlink, pick(a, Create, Create, Create, Symlink)
	if a.IntN(5) == 0 {
		p, removal, making, ops = pick(a, madeDirs...), Rmdir, Mkdir, ops[2:]
	}
	round := []script{{requests: []Request{a.request(maker, Users[0], removal, p), a.request(maker, pick(a, Users[1:]...), making, p)}}}
	for _, node := range a.nodes {
		if node == maker {
			continue
		}
		s := script{delay: a.tick + a.upTo(3*a.tick)}
		for range 2 {
			op, user := pick(a, ops...), pick(a, Users...)
			if op == Chmod || op == Chown {
				user = Users[0]
			}
			s.requests = append(s.requests, a.request(node, user, op, p))
		}
		round = append(round, s)
	}
	return round
}

// fields has the nodes change different fields of one file at once, often one that has no record yet.
func (a *author) fields() (round []script) {
	p := a.focus()[0]
	if len(a.planted) > 0 && a.IntN(3) > 0 {
		p, a.planted = a.planted[0].Path, a.planted[1:]
	}
	order := a.Perm(3)
	for i, node := range a.nodes {
		r := a.request(node, Users[0], Chown, p)
		switch order[i] {
		case 0:
			r = a.request(node, Users[0], Chmod, p)
		case 1:
			r.UID, r.GID = pick(a, Users[1:]...).UID, Keep
		case 2:
			r.UID, r.GID = Keep, pick(a, Users[1:]...).GID
		}
		round = append(round, script{a.upTo(a.tick), []Request{r, a.request(node, Users[0], Open, p)}})
	}
	return round
}

// replace renames new files over a name that always exists, while every node opens it.
func (a *author) replace() []script {
	const current, draft = shared + "/current", shared + "/draft"
	var writer script
	node, user := a.node(), pick(a, Users...)
	for range 1 + a.IntN(3) {
		writer.requests = append(writer.requests, a.request(node, user, Create, draft), a.move(node, user, Rename, draft, current))
	}
	round := []script{writer}
	for _, node := range a.nodes {
		reader := script{delay: a.upTo(4 * a.tick)}
		for range len(writer.requests) {
			reader.requests = append(reader.requests, a.request(node, pick(a, Users...), Open, current))
		}
		round = append(round, reader)
	}
	return round
}

// rotate has one node put a file aside and make another, between two calls of a second node.
func (a *author) rotate() []script {
	paths, rotator, other := a.focus(), a.node(), a.node()
	p, aside := paths[0], path.Join(path.Dir(paths[0]), "old")
	user := pick(a, Users...)
	last := a.request(other, user, pick(a, Open, Open, Unlink), p)
	if a.IntN(3) == 0 {
		last = a.move(other, user, Rename, p, pick(a, aside, path.Join(path.Dir(p), "e")))
	}
	return []script{{requests: []Request{
		a.request(other, user, Create, p),
		a.request(other, user, Open, p),
		a.move(rotator, Users[0], Rename, p, aside),
		a.request(rotator, pick(a, Users...), Create, p),
		last,
		a.request(a.node(), Users[0], Open, p),
	}}}
}

// alias gives a file a second name, and has the nodes take turns on both.
func (a *author) alias() []script {
	paths := []string{a.focus()[0], path.Join(pick(a, ".", sticky, shared), "e")}
	s := script{requests: []Request{
		a.request(a.node(), Users[0], Unlink, paths[1]),
		a.move(a.node(), Users[0], Link, paths[0], paths[1]),
	}}
	a.taken[paths[1]] = a.taken[paths[0]]
	for range a.IntN(6) {
		s.requests = append(s.requests, a.anyCall(a.node(), paths))
	}
	return []script{s}
}

// clear removes a directory or renames it with its files, while another node works in it.
func (a *author) clear() []script {
	order, node := a.Perm(len(madeDirs)), a.node()
	dir, other := madeDirs[order[0]], madeDirs[order[1]]
	var remover, worker script
	for _, name := range []string{"a", "b", "c", "e", "old"} {
		remover.requests = append(remover.requests, a.request(node, Users[0], Unlink, path.Join(dir, name)))
	}
	remover.requests = append(remover.requests, pick(a, a.request(node, Users[0], Rmdir, dir), a.move(node, Users[0], Rename, other, dir)))
	worker.delay, node = a.upTo(12*a.tick), a.node()
	for range 3 {
		worker.requests = append(worker.requests, a.anyCall(node, []string{path.Join(dir, "a"), path.Join(other, "a")}))
	}
	return []script{remover, worker}
}
