package fs

import (
	"math"
	"slices"
	"time"

	"fusenfs.io/csi/fusenfs/internal/coherence"
)

// mostGivenNames bounds the names that are kept for one file, and so those that an open has checked.
const mostGivenNames = 4

// givenNames are the names under which the kernel may find a node without asking. An OPEN does
// not say which of them it came by. The node's lock guards them.
type givenNames struct {
	list        []givenName
	othersUntil coherence.Time // when the last name expires for which there was no room
	// displaced are names in this directory whose last LOOKUP found a new file. The kernel holds no lock as it checks
	// a cached name, so a removal or rename may be going on with the old one. Only its next LOOKUP gives it the new.
	displaced []displacedName
}

type displacedName struct {
	name string
	// answeredAt is when that LOOKUP ended. One that was sent earlier is another check of the same cached name.
	answeredAt coherence.Time
}

const unanswered = coherence.Time(math.MaxInt64)

type givenName struct {
	place
	validUntil coherence.Time // zero if the kernel may not keep it at all
}

// inUse reports whether a request may yet arrive for which the kernel took the name from its cache.
func (g givenName) inUse(clock *coherence.Clock) bool {
	return clock.Within(g.validUntil, coherence.Transit)
}

// wasInUse is inUse at an earlier time.
func (g givenName) wasInUse(at coherence.Time) bool {
	return g.validUntil != 0 && at < g.validUntil+coherence.Time(coherence.Transit)
}

// expiry returns when a name expires that is given now.
func expiry(clock *coherence.Clock, lifetime time.Duration) coherence.Time {
	if lifetime == 0 {
		return 0
	}
	return clock.Now() + coherence.Time(lifetime)
}

// give adds a name. Only then do expired ones go, so that an open that was held up still has its own checked.
func (g *givenNames) give(clock *coherence.Clock, at place, validUntil coherence.Time) {
	validUntil = max(validUntil, g.take(at))
	if g.dropExpired(clock); len(g.list) == mostGivenNames {
		g.othersUntil = max(g.othersUntil, g.take(g.list[0].place))
	}
	g.list = append(g.list, givenName{at, validUntil})
}

// lookedUp follows a LOOKUP that was sent then and has found the file which we knew of.
func (g *givenNames) lookedUp(name string, sent coherence.Time) {
	g.displaced = slices.DeleteFunc(g.displaced, func(d displacedName) bool { return d.name == name && d.answeredAt <= sent })
}

// displace keeps the latest few, since the next LOOKUP follows at once.
func (g *givenNames) displace(name string, answeredAt coherence.Time) {
	g.lookedUp(name, unanswered)
	g.displaced = append(g.displaced[max(len(g.displaced)+1-mostGivenNames, 0):], displacedName{name, answeredAt})
}

func (g *givenNames) isDisplaced(name string) bool {
	return slices.ContainsFunc(g.displaced, func(d displacedName) bool { return d.name == name })
}

// take removes a name, and returns when it would have expired.
func (g *givenNames) take(at place) coherence.Time {
	taken := g.get(at)
	g.list = slices.DeleteFunc(g.list, func(name givenName) bool { return name.place == at })
	return taken.validUntil
}

func (g *givenNames) get(at place) givenName {
	if i := slices.IndexFunc(g.list, func(name givenName) bool { return name.place == at }); i >= 0 {
		return g.list[i]
	}
	return givenName{}
}

func (g *givenNames) dropExpired(clock *coherence.Clock) {
	g.list = slices.DeleteFunc(g.list, func(name givenName) bool { return !name.inUse(clock) })
}

func (g *givenNames) hasOthers(clock *coherence.Clock) bool {
	return clock.Within(g.othersUntil, coherence.Transit)
}

func (g *givenNames) inUse(clock *coherence.Clock) bool {
	return g.hasOthers(clock) || slices.ContainsFunc(g.list, func(name givenName) bool { return name.inUse(clock) })
}
