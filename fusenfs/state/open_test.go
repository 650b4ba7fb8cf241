package state

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// version1 has one slab of 32-byte cells. Its writer died in two calls of Replace:
// after publishing "new" in place of "old", and before publishing anything for "kept".
func version1() []byte {
	image := make([]byte, 0x10000+0x410000)
	copy(image, "fusenfsS\x01\x00\x00\x00")
	copy(image[0x10000:], "\x20\x00\x00\x00\x05\x00\x00\x00")
	for i, cell := range []string{
		"\x09\x00\x00\x00\x00\x00\x00\x00\x03\x00\x00\x00\x02\x01\x01\x00old",
		"\x00\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x02\x01\x00\x00free",
		"\x03\x00\x00\x00\x00\x00\x00\x00\x05\x00\x00\x00\x02\x01\x00\x00first",
		"\x09\x00\x00\x00\x00\x00\x00\x00\x03\x00\x00\x00\x02\x01\x00\x00new",
		"\x05\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x02\x01\x01\x00kept",
	} {
		copy(image[0x10040+32*i:], cell)
	}
	return image
}

func fileOf(image []byte) *os.File {
	file := os.NewFile(uintptr(must(unix.MemfdCreate("test", unix.MFD_CLOEXEC))), "test")
	must(file.Write(image))
	return file
}

func TestReadsVersion1(t *testing.T) {
	s := must(Open(fileOf(version1())))
	defer s.Close()
	must(s.Put(testKind, []byte("last")))
	if got := fmt.Sprint(contents(s)); got != "[first kept new last]" {
		t.Errorf("got %s", got)
	}
}

func TestUnreadableStateIsLeftUntouched(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{
		"empty":             func([]byte) []byte { return nil },
		"another magic":     func(b []byte) []byte { b[0]++; return b },
		"a later version":   func(b []byte) []byte { b[8]++; return b },
		"cut short":         func(b []byte) []byte { return b[:len(b)-4096] },
		"unknown cell size": func(b []byte) []byte { b[0x10000]++; return b },
		"too many cells":    func(b []byte) []byte { b[0x10007] = 1; return b },
		"oversized record":  func(b []byte) []byte { b[0x10040+4*32+8] = 17; return b },
	} {
		image := damage(version1())
		file := fileOf(image)
		if _, err := Open(file); !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: %v", name, err)
		}
		if !bytes.Equal(must(io.ReadAll(io.NewSectionReader(file, 0, 1<<30))), image) {
			t.Errorf("%s: the file was changed", name)
		}
		check(t, file.Close())
	}
}

const (
	writerVariable = "FUSENFS_STATE_WRITER"
	keptRecords    = 20
)

// checkedRecord is a number, and then one byte repeated as many times as it says.
func checkedRecord(number uint64, size byte) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, number), bytes.Repeat([]byte{size}, int(size)*9)...)
}

func replaceForEver() {
	s := must(Open(os.NewFile(3, "state")))
	records := slices.Collect(s.Records(testKind))
	fmt.Print(".")
	for round := 0; ; round++ {
		i := rand.N(len(records))
		if err := records[i].Replace(checkedRecord(uint64(i), byte(rand.N(256)))); err != nil {
			panic(err)
		}
		if round%64 == 0 {
			s.Trim()
		}
	}
}

func TestKilledWriterLeavesEveryRecordWhole(t *testing.T) {
	if os.Getenv(writerVariable) != "" {
		replaceForEver()
	}
	s := must(New("test"))
	for i := range uint64(keptRecords) {
		must(s.Put(testKind, checkedRecord(i, 0)))
	}
	for range 50 {
		file := duplicate(s.File())
		check(t, s.Close())
		writer := exec.Command(os.Args[0], "-test.run", t.Name())
		writer.Env, writer.ExtraFiles = append(os.Environ(), writerVariable+"=1"), []*os.File{file}
		started := must(writer.StdoutPipe())
		check(t, writer.Start())
		must(started.Read(make([]byte, 1)))
		time.Sleep(rand.N(2 * time.Millisecond))
		check(t, writer.Process.Kill())
		_ = writer.Wait()

		s = must(Open(file))
		got := contents(s)
		if len(got) != keptRecords {
			t.Fatalf("%d records are left of %d", len(got), keptRecords)
		}
		for i, data := range got {
			if data != string(checkedRecord(uint64(i), byte((len(data)-8)/9))) {
				t.Fatalf("record %d is %q", i, data)
			}
		}
	}
	check(t, s.Close())
}
