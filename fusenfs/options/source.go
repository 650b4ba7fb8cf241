package options

import (
	"fmt"
	"net"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// maxPath is MNTPATHLEN (RFC 1813, section 5.1.3).
const maxPath = 1024

var hostName = regexp.MustCompile(`^[a-z0-9_][a-z0-9_.-]{0,253}$`)

// Source is SERVER:/PATH.
type Source struct {
	Server string // a host name or an address, without brackets
	Path   string // clean and absolute
}

// ParseSource parses SERVER:/PATH. An IPv6 address may stand in brackets.
func ParseSource(text string) (Source, error) {
	server, rest, found := strings.Cut(text, ":/")
	if !found || strings.EqualFold(strings.TrimSpace(server), "nfs") && strings.HasPrefix(rest, "/") {
		return Source{}, fmt.Errorf("export %.80q: write SERVER:/PATH, such as nas.example:/export", text)
	}
	return NewSource(server, "/"+rest)
}

// NewSource checks a server and a path that were given apart. The path's leading slash is optional.
func NewSource(server, share string) (Source, error) {
	server, err := cleanServer(strings.TrimSpace(server))
	if err != nil {
		return Source{}, err
	}
	share = strings.TrimSpace(share)
	switch {
	case share == "":
		return Source{}, fmt.Errorf("no path on server %s is given; its root is /", server)
	case len(share) > maxPath:
		return Source{}, fmt.Errorf("path %.80q... is longer than %d bytes", share, maxPath)
	case strings.ContainsFunc(share, unicode.IsControl):
		return Source{}, fmt.Errorf("path %q has a control character", share)
	case slices.Contains(strings.Split(share, "/"), ".."):
		return Source{}, fmt.Errorf(`path %q has "..": name the directory directly`, share)
	}
	return Source{Server: server, Path: path.Clean("/" + share)}, nil
}

func cleanServer(server string) (string, error) {
	bare := server
	if strings.HasPrefix(server, "[") && strings.HasSuffix(server, "]") {
		bare = server[1 : len(server)-1]
	}
	if address, err := netip.ParseAddr(bare); err == nil && (address.Zone() == "" || hostName.MatchString(strings.ToLower(address.Zone()))) {
		return address.String(), nil
	}
	if name := strings.ToLower(server); hostName.MatchString(name) {
		return name, nil
	}
	if host, port, err := net.SplitHostPort(server); err == nil && port != "" && strings.Trim(port, "0123456789") == "" {
		return "", fmt.Errorf("server %.80q has a port: give %.80q as the server, and the option port=%.5s", server, host, port)
	}
	return "", fmt.Errorf("server %.80q is neither a host name nor an IP address", server)
}

// String returns the form that ParseSource takes.
func (s Source) String() string {
	if strings.Contains(s.Server, ":") {
		return "[" + s.Server + "]:" + s.Path
	}
	return s.Server + ":" + s.Path
}
