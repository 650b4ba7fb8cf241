// Package list is the text form of a volume's owners by path, for moves and repairs.
// docs/formats/owners.md has the format.
package list

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership"
)

const (
	title    = "fusenfs owners"
	version  = "1"
	lastLine = "end"
	maxLine  = 1 << 20

	// typeLetters are those of find(1), in the order of nfs.FileType.
	typeLetters = "fdbclsp"
)

// Entry is one file's line.
type Entry struct {
	Type nfs.FileType
	ownership.Owner
	Path string // from the volume's root, which is "."
}

// Writer writes a list. An error sticks until Close.
type Writer struct{ out *bufio.Writer }

// NewWriter starts a list. The group is the last fsGroup, or nil.
func NewWriter(out io.Writer, group *uint32) Writer {
	w := Writer{bufio.NewWriterSize(out, 256<<10)}
	_, _ = fmt.Fprintln(w.out, title, version)
	if group != nil {
		_, _ = fmt.Fprintln(w.out, "fsgroup", *group)
	}
	return w
}

// Add writes a line, in ASCII whatever bytes the path has.
func (w Writer) Add(e Entry) {
	_, _ = fmt.Fprintf(w.out, "%c %d %d %04o %+q\n", typeLetters[e.Type-1], e.UID, e.GID, e.Mode, e.Path)
}

// Close ends the list.
func (w Writer) Close() error {
	_, _ = fmt.Fprintln(w.out, lastLine)
	return w.out.Flush()
}

// List is the owners of a whole volume.
type List struct {
	Group *uint32
	lines map[string]Line // by path
}

// Line is an Entry, and where it stood in a list that was read.
type Line struct {
	Entry
	Number int
}

// Add puts in an entry, in place of any with its path.
func (l *List) Add(e Entry) {
	if l.lines == nil {
		l.lines = map[string]Line{}
	}
	l.lines[e.Path] = Line{Entry: e}
}

// Line returns the line of a path. Like OwnerOf and Lines, it takes a nil List for an empty one.
func (l *List) Line(path string) (line Line, listed bool) {
	if l != nil {
		line, listed = l.lines[path]
	}
	return line, listed
}

// OwnerOf returns the owner of a path, if that is listed with this type.
func (l *List) OwnerOf(path string, fileType nfs.FileType) (ownership.Owner, bool) {
	line, listed := l.Line(path)
	return line.Owner, listed && line.Type == fileType
}

// Lines yields all, in no order.
func (l *List) Lines() iter.Seq[Line] {
	if l == nil {
		l = &List{}
	}
	return maps.Values(l.lines)
}

// Print writes the list, sorted by path.
func (l *List) Print(out io.Writer) error {
	w := NewWriter(out, l.Group)
	for _, path := range slices.Sorted(maps.Keys(l.lines)) {
		w.Add(l.lines[path].Entry)
	}
	return w.Close()
}

// Parse reads a list. An error names the line at fault.
func Parse(in io.Reader) (*List, error) {
	scanner := bufio.NewScanner(transform.NewReader(in, unicode.BOMOverride(encoding.Nop.NewDecoder())))
	scanner.Buffer(nil, maxLine)
	scanner.Split(scanLines)
	p := parser{List: List{lines: map[string]Line{}}}
	for scanner.Scan() {
		p.number++
		if text := strings.TrimSpace(scanner.Text()); text != "" && text[0] != '#' {
			if err := p.parseLine(text); err != nil {
				return nil, fmt.Errorf("line %d: %w", p.number, err)
			}
		}
	}
	switch err := scanner.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, fmt.Errorf("line %d: longer than the limit of 1 MiB", p.number+1)
	case err != nil:
		return nil, fmt.Errorf("line %d: %w", p.number+1, err)
	case !p.started:
		return nil, errors.New("the list is empty; `fusenfs owners export` writes one")
	case !p.ended:
		return nil, fmt.Errorf("line %d: the list stops here without its last line, %q, so it was cut short", p.number, lastLine)
	}
	return &p.List, nil
}

// scanLines also ends a line at a CR that no LF follows.
func scanLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	if end := bytes.IndexAny(data, "\r\n"); end >= 0 && end+1 < len(data) && data[end] == '\r' && data[end+1] != '\n' {
		return end + 1, data[:end], nil
	}
	return bufio.ScanLines(data, atEOF)
}

type parser struct {
	List
	number         int
	started, ended bool
}

func (p *parser) parseLine(text string) error {
	word, rest := cutField(text)
	switch word = strings.ToLower(word); {
	case !p.started:
		p.started = true
		return checkTitle(text)
	case p.ended:
		return fmt.Errorf("text follows the last line, %q", lastLine)
	case word == lastLine && rest == "":
		p.ended = true
		return nil
	case word == "fsgroup":
		gid, err := parseID(rest, "group")
		if err == nil && p.Group != nil && *p.Group != gid {
			return fmt.Errorf("the fsgroup was already given as %d", *p.Group)
		}
		p.Group = &gid
		return err
	}
	entry, err := parseEntry(word, rest)
	if err != nil {
		return err
	}
	if earlier, ok := p.lines[entry.Path]; ok && earlier.Entry != entry {
		return fmt.Errorf("line %d says otherwise of %q", earlier.Number, entry.Path)
	}
	p.lines[entry.Path] = Line{entry, p.number}
	return nil
}

func checkTitle(text string) error {
	found, ok := strings.CutPrefix(strings.ToLower(strings.Join(strings.Fields(text), " ")), title+" ")
	if _, err := strconv.Atoi(found); !ok || err != nil {
		return fmt.Errorf("a list from `fusenfs owners export` starts with %q, not %.60q", title+" "+version, text)
	}
	if found != version {
		return fmt.Errorf("the list has version %s, and this release reads version %s: use a newer fusenfs", found, version)
	}
	return nil
}

func cutField(text string) (field, rest string) {
	if end := strings.IndexAny(text, " \t"); end >= 0 {
		return text[:end], strings.TrimSpace(text[end:])
	}
	return text, ""
}

func parseEntry(letter, rest string) (e Entry, err error) {
	uid, rest := cutField(rest)
	gid, rest := cutField(rest)
	mode, rest := cutField(rest)
	if rest == "" {
		return e, errors.New(`expected TYPE UID GID MODE "PATH"`)
	}
	if e.Type = nfs.FileType(strings.Index(typeLetters, letter) + 1); len(letter) != 1 || e.Type == 0 {
		return e, fmt.Errorf("the type %.20q is none of the letters %s", letter, typeLetters)
	}
	if e.UID, err = parseID(uid, "owner"); err != nil {
		return e, err
	}
	if e.GID, err = parseID(gid, "group"); err != nil {
		return e, err
	}
	bits, err := strconv.ParseUint(mode, 8, 12)
	if err != nil {
		return e, fmt.Errorf("the mode %.20q is not an octal number up to 7777", mode)
	}
	e.Mode = uint32(bits)
	e.Path, err = parsePath(rest)
	return e, err
}

func parseID(text, what string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("the %s %.20q is not a number up to 4294967295", what, text)
	}
	return uint32(id), nil
}

func parsePath(quoted string) (string, error) {
	name, err := strconv.Unquote(quoted)
	switch {
	case err != nil || quoted[0] != '"':
		return "", fmt.Errorf("the path must be in straight double quotes, with \\\" and \\\\ for those characters: %.80q", quoted)
	case strings.ToValidUTF8(quoted, "") != quoted:
		return "", fmt.Errorf("the path is not UTF-8; write other bytes as \\xNN: %.80q", quoted)
	case name == "" || strings.Contains(name, "\x00") || slices.Contains(strings.Split(name, "/"), ".."):
		return "", fmt.Errorf("the path %.80q is empty, or has a NUL or `..` in it", name)
	}
	return path.Clean("./" + name), nil
}
