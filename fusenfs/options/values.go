package options

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// maxID is the highest id: one more means "no id" to the kernel.
const maxID uint32 = math.MaxUint32 - 1

// A valueParser turns the text after "=" into the value of a setting.
type valueParser func(text string) (any, error)

func number[T int | uint32 | time.Duration](least, most uint64, unit T) valueParser {
	return func(text string) (any, error) {
		n, err := strconv.ParseUint(text, 10, 64)
		if err != nil || n < least || n > most {
			return nil, fmt.Errorf("give a whole number from %d to %d", least, most)
		}
		return T(n) * unit, nil
	}
}

var (
	portNumber = number(0, math.MaxUint16, 1)
	count      = number(0, math.MaxInt32, 1)
	seconds    = number(0, math.MaxUint32, time.Second)
	id         = number(0, uint64(maxID), uint32(1))
)

// transferSize rounds as nfs(5) describes for rsize and wsize. Zero asks for the largest.
func transferSize(text string) (any, error) {
	n, err := strconv.ParseUint(text, 10, 64)
	switch {
	case err != nil:
		return nil, errors.New("give a number of bytes, such as 1048576")
	case n == 0 || n > 1<<20:
		return 1 << 20, nil
	case n < 1024:
		return 4096, nil
	}
	return int(n &^ 1023), nil
}

// choice takes one of the keys, in any letter case. The reason explains why there are no others.
func choice[T any](values map[string]T, reason string) valueParser {
	return func(text string) (any, error) {
		if value, ok := values[strings.ToLower(text)]; ok {
			return value, nil
		}
		return nil, errors.New(reason + "use " + strings.Join(slices.Sorted(maps.Keys(values)), " or "))
	}
}

func oneOf[T ~string](reason string, words ...T) valueParser {
	values := map[string]T{}
	for _, word := range words {
		values[string(word)] = word
	}
	return choice(values, reason)
}

var boolean = choice(map[string]bool{"true": true, "false": false}, "")

func anyText(text string) (any, error) { return text, nil }

func serverName(text string) (any, error) { return cleanServer(text) }

var labelForm = regexp.MustCompile(`^[\w.:,-]+$`)

func selinuxLabel(text string) (any, error) {
	if !labelForm.MatchString(text) {
		return nil, errors.New(`give a label such as "system_u:object_r:container_file_t:s0:c1,c2"`)
	}
	return text, nil
}
