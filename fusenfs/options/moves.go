package options

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Moves says where servers have gone: it maps an old name or address to the next one.
// Volume ids, attributes and resumable state go on naming the old one, so they need no editing.
type Moves map[string]string

// Moved holds the moves that this process follows. Set it before any client is made.
var Moved Moves

// ParseMoves reads entries of the form OLD=NEW. A server may move several times, but not in a circle.
func ParseMoves(entries []string) (Moves, error) {
	moves := Moves{}
	for _, entry := range entries {
		from, to, found := strings.Cut(entry, "=")
		if !found {
			return nil, fmt.Errorf("%.80q: write OLD=NEW, such as 192.0.2.1=nas.example", entry)
		}
		from, err := cleanServer(strings.TrimSpace(from))
		if err == nil {
			to, err = cleanServer(strings.TrimSpace(to))
		}
		if err != nil {
			return nil, fmt.Errorf("%.80q: %w", entry, err)
		}
		if earlier, repeated := moves[serverKey(from)]; repeated && serverKey(earlier) != serverKey(to) {
			return nil, fmt.Errorf("sends %s to both %s and %s: keep one", from, earlier, to)
		}
		if onward := moves.Names(to); slices.ContainsFunc(onward, func(name string) bool { return serverKey(name) == serverKey(from) }) {
			return nil, fmt.Errorf("leads in a circle, from %s to %s: remove the entry that starts at the server's present name or address",
				from, strings.Join(onward, " to "))
		}
		moves[serverKey(from)] = to
	}
	return moves, nil
}

// serverKey is the same for all spellings of a server. A trailing dot is dropped only here:
// in a lookup it keeps the resolver from trying its search domains.
func serverKey(server string) string {
	server = strings.ToLower(strings.TrimSuffix(server, "."))
	if address, err := netip.ParseAddr(server); err == nil {
		return address.Unmap().String()
	}
	return server
}

// Names returns server and all the names and addresses that it has had since. The last is its present one.
func (m Moves) Names(server string) []string {
	var names []string
	for moved := true; moved; server, moved = m[serverKey(server)] {
		names = append(names, server)
	}
	return names
}

// Current returns s with its server's present name or address.
func (s Source) Current() Source {
	names := Moved.Names(s.Server)
	s.Server = names[len(names)-1]
	return s
}

// SameServer reports whether both now lead to one name or address.
func (s Source) SameServer(other Source) bool {
	return serverKey(s.Current().Server) == serverKey(other.Current().Server)
}
