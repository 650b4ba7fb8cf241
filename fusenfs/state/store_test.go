package state

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const testKind Kind = 0x0102

type fataler interface {
	Helper()
	Fatal(...any)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func duplicate(file *os.File) *os.File {
	return os.NewFile(uintptr(must(unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0))), "state")
}

func reopen(t fataler, s *Store) *Store {
	t.Helper()
	file := duplicate(s.File())
	check(t, s.Close())
	return must(Open(file))
}

func contents(s *Store) (all []string) {
	for r := range s.Records(testKind) {
		all = append(all, string(r.Bytes()))
	}
	return all
}

func residentBytes(t *testing.T, s *Store) int64 {
	var stat unix.Stat_t
	check(t, unix.Fstat(int(s.File().Fd()), &stat))
	return stat.Blocks * 512
}

func TestAgreesWithAList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := must(New("test"))
		defer func() { check(t, s.Close()) }()
		var records []Record
		var want []string
		data := func() []byte {
			size := rapid.OneOf(rapid.IntRange(0, 300), rapid.IntRange(0, 20000)).Draw(t, "size")
			return bytes.Repeat([]byte{rapid.ByteMin(1).Draw(t, "byte")}, size)
		}
		pick := func(t *rapid.T) int {
			if len(records) == 0 {
				t.Skip("no record")
			}
			return rapid.IntRange(0, len(records)-1).Draw(t, "record")
		}
		t.Repeat(map[string]func(*rapid.T){
			"put": func(*rapid.T) {
				d := data()
				records, want = append(records, must(s.Put(testKind, d))), append(want, string(d))
			},
			"put another kind":  func(*rapid.T) { must(s.Put(testKind+1, data())) },
			"leave unpublished": func(*rapid.T) { must(s.Alloc(testKind, len(data()))) },
			"replace": func(t *rapid.T) {
				i, d := pick(t), data()
				check(t, records[i].Replace(d))
				want[i] = string(d)
			},
			"free": func(t *rapid.T) {
				i := pick(t)
				records[i].Free()
				records, want = slices.Delete(records, i, i+1), slices.Delete(want, i, i+1)
			},
			"trim": func(*rapid.T) { s.Trim() },
			"reopen": func(t *rapid.T) {
				s = reopen(t, s)
				records = slices.Collect(s.Records(testKind))
			},
			"": func(t *rapid.T) {
				if got := contents(s); !slices.Equal(got, want) {
					t.Fatalf("got %.20q, want %.20q", got, want)
				}
			},
		})
	})
}

func TestSizes(t *testing.T) {
	s := must(New("test"))
	defer s.Close()
	for _, size := range []int{1, 16, 17, 4096 + 64, MaxSize} {
		for range 5 { // the largest go past one slab
			b := must(s.Alloc(testKind, size)).Bytes()
			if len(b) != size || cap(b) != size || uintptr(unsafe.Pointer(&b[0]))%8 != 0 {
				t.Errorf("asked for %d bytes and got %d of %d at %p", size, len(b), cap(b), &b[0])
			}
		}
	}
	for _, size := range []int{-1, MaxSize + 1} {
		if _, err := s.Alloc(testKind, size); err == nil {
			t.Errorf("a record of %d bytes was accepted", size)
		}
	}
}

func TestBuffersCostTheirSizeAndTrimGivesItBack(t *testing.T) {
	for _, payload := range []int{4 << 10, 128 << 10, 1 << 20} {
		s := must(New("test"))
		const total = 16 << 20
		fill := func() (records []Record) {
			for range total / payload {
				records = append(records, must(s.Put(testKind, make([]byte, payload+64))))
			}
			return records
		}
		for range 2 { // the second round reuses the first one's pages
			for _, r := range fill() {
				r.Free()
			}
		}
		if got := residentBytes(t, s); got > total*11/10 {
			t.Errorf("%d bytes in buffers of %d take %d", total, payload, got)
		}
		s.Trim()
		if got, limit := residentBytes(t, s), int64(8*os.Getpagesize()); got > limit {
			t.Errorf("%d bytes are left after Trim of buffers of %d", got, payload)
		}
		check(t, s.Close())
	}
}

func TestUseAfterCloseReachesNoSuccessor(t *testing.T) {
	s := must(New("test"))
	r := must(s.Put(testKind, []byte("12345678")))
	next := reopen(t, s)
	defer next.Close()

	r.Word(0).Add(1)
	copy(r.Bytes(), "late")
	if err := r.Replace(nil); !errors.Is(err, ErrClosed) {
		t.Errorf("Replace: %v", err)
	}
	r.Free()
	s.Trim()
	if got := fmt.Sprint(contents(next)); got != "[12345678]" {
		t.Errorf("the successor has %s", got)
	}
}
