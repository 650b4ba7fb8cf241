package options

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode"
)

// maxLength bounds all the options of one mount.
const maxLength = 16 << 10

// given is the value of a setting, with the option that set it as it was typed.
type given struct {
	value any
	text  string
}

type settings map[string]given

// Parse reads lists of options, each joined by commas or line ends. Their order does not matter.
// It opens no file: see Mount.LoadCertificates.
func Parse(lists ...string) (Mount, error) {
	length := 0
	s := settings{}
	for _, list := range lists {
		if length += len(list); length > maxLength {
			return Mount{}, fmt.Errorf("mount options are longer than %d bytes", maxLength)
		}
		words, err := split(list)
		if err != nil {
			return Mount{}, err
		}
		for _, word := range words {
			if err := s.add(word); err != nil {
				return Mount{}, err
			}
		}
	}
	return s.mount()
}

// Join returns the lists for Parse of a volume's attributes and its mount options. The two must
// agree, except that applyFSGroup among the mount options wins, since only those can be edited.
func Join(attributes, mountOptions []string) []string {
	isApply := func(word string) bool {
		setting, _, err := interpret(word)
		return err == nil && setting == "applyfsgroup"
	}
	// Parse reports a list that cannot be split.
	overriding, _ := split(strings.Join(mountOptions, ","))
	if words, err := split(strings.Join(attributes, ",")); err == nil && slices.ContainsFunc(overriding, isApply) {
		attributes = slices.DeleteFunc(words, isApply)
	}
	return slices.Concat(attributes, mountOptions)
}

// split cuts a list at the commas and line ends that are not between double quotes.
func split(list string) ([]string, error) {
	var words []string
	start, quoted := 0, false
	for i, c := range list + "," {
		switch {
		case c == '"':
			quoted = !quoted
		case !quoted && (c == ',' || c == '\n' || c == '\r'):
			if word := strings.TrimSpace(list[start:i]); word != "" {
				words = append(words, word)
			}
			start = i + 1
		}
	}
	if quoted {
		return nil, fmt.Errorf("mount option %.80q lacks a closing quote", list[start:])
	}
	return words, nil
}

func (s settings) add(word string) error {
	setting, value, err := interpret(word)
	if err != nil {
		return fmt.Errorf("mount option %.80q: %w", word, err)
	}
	earlier, repeated := s[setting]
	switch {
	case setting == "":
	case !repeated || narrows(setting, value, earlier.value):
		s[setting] = given{value, word}
	case !reflect.DeepEqual(value, earlier.value) && !narrows(setting, earlier.value, value):
		return contradiction(earlier.text, word)
	}
	return nil
}

// narrows reports whether one value is a special case of another, as vers=4.1 is of vers=4.
func narrows(setting string, special, general any) bool {
	return general == V4 && (special == V41 || special == V42) || setting == "proto" && general == "tcp"
}

func contradiction(a, b string) error {
	return fmt.Errorf("mount options %.80q and %.80q contradict each other: remove one", a, b)
}

func interpret(word string) (setting string, value any, err error) {
	name, text, hasValue := strings.Cut(word, "=")
	name, text = strings.ToLower(strings.TrimSpace(name)), strings.TrimSpace(text)
	if len(text) >= 2 && text[0] == '"' && text[len(text)-1] == '"' {
		text = text[1 : len(text)-1]
	}
	r, known := rules[name]
	switch {
	case strings.HasPrefix(name, "x-mount."):
		return "", nil, errors.New("mount(8) is not run, so its own options cannot work; remove it")
	case strings.HasPrefix(name, "x-"):
		return "", nil, nil
	case strings.ContainsAny(name, " \t"):
		return "", nil, errors.New("put commas between options")
	case !known:
		return "", nil, errors.New("there is no such option; docs/parameters.md lists them all")
	case r.refusal != "":
		return "", nil, errors.New(r.refusal)
	case !hasValue && r.bare != nil:
		return r.setting, r.bare, nil
	case r.parse == nil:
		return "", nil, errors.New("it takes no value")
	case text == "":
		return "", nil, errors.New("it needs a value")
	case strings.ContainsFunc(text, isUnquotable):
		return "", nil, errUnquotable
	}
	value, err = r.parse(text)
	return r.setting, value, err
}

var errUnquotable = errors.New("a value cannot hold a quote or a control character")

func isUnquotable(c rune) bool { return c == '"' || unicode.IsControl(c) }
