package lab

import (
	"bytes"
	"encoding/gob"
	"errors"
	"net"
	"net/rpc"
	"os"
	"syscall"
	"testing"
)

// Process is a child that runs Funcs as some user. Its descriptors, locks and mappings last
// from call to call. Calls may overlap.
type Process struct {
	*Daemon
	client *rpc.Client
}

// Process starts a child as u. It keeps u's directory busy until it ends.
func (u User) Process(t testing.TB) *Process {
	t.Helper()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	Check(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "parent"), os.NewFile(uintptr(pair[1]), "child")
	defer ours.Close()
	defer theirs.Close()
	conn, err := net.FileConn(ours)
	Check(t, err)
	t.Cleanup(func() { conn.Close() })
	cmd := u.Command(testBinary)
	cmd.Env = append(cmd.Env, roleVariable+"="+roleWorker)
	cmd.ExtraFiles = []*os.File{theirs}
	return &Process{Daemon: Start(t, "workload", cmd), client: rpc.NewClient(conn)}
}

// Func is a Go function that runs in a Process. Its argument and result travel by gob.
type Func[In, Out any] struct{ index int }

// None is the argument or result of a Func that has no use for one.
type None struct{}

// funcs is the same in parent and child, because both initialise the same program.
var funcs []func([]byte) ([]byte, error)

// NewFunc declares a Func. Call it only to initialise a package-level variable.
func NewFunc[In, Out any](f func(In) (Out, error)) Func[In, Out] {
	funcs = append(funcs, func(argument []byte) ([]byte, error) {
		in, err := decode[In](argument)
		if err != nil {
			return nil, err
		}
		out, err := f(in)
		result, encodeErr := encode(out)
		return result, errors.Join(err, encodeErr)
	})
	return Func[In, Out]{len(funcs) - 1}
}

// Call runs f in p. The error keeps its text, and its errno for errors.Is.
func (f Func[In, Out]) Call(p *Process, in In) (out Out, err error) {
	argument, err := encode(in)
	if err != nil {
		return out, err
	}
	var reply Reply
	if err := p.client.Call("Worker.Call", Request{f.index, argument}, &reply); err != nil {
		return out, err
	}
	out, err = decode[Out](reply.Result)
	if reply.Error != "" {
		return out, remoteError{reply.Error, reply.Errno}
	}
	return out, err
}

// Run runs f as u in a child that then exits. An error ends the test.
func (f Func[In, Out]) Run(t testing.TB, u User, in In) Out {
	t.Helper()
	p := u.Process(t)
	out, err := f.Call(p, in)
	Check(t, err)
	p.Kill()
	return out
}

// Request is exported only because net/rpc demands it.
type Request struct {
	Func     int
	Argument []byte
}

// Reply is exported only because net/rpc demands it.
type Reply struct {
	Result []byte
	Error  string
	Errno  syscall.Errno
}

type worker struct{}

func (worker) Call(request Request, reply *Reply) error {
	var err error
	if reply.Result, err = funcs[request.Func](request.Argument); err != nil {
		reply.Error = err.Error()
		reply.Errno, _ = errors.AsType[syscall.Errno](err)
	}
	return nil
}

func serveCalls() {
	const parent = 3
	syscall.CloseOnExec(parent)
	if err := rpc.RegisterName("Worker", worker{}); err != nil {
		panic(err)
	}
	rpc.ServeConn(os.NewFile(parent, "parent"))
}

type remoteError struct {
	text  string
	errno syscall.Errno
}

func (e remoteError) Error() string { return e.text }

func (e remoteError) Unwrap() error {
	if e.errno == 0 {
		return nil
	}
	return e.errno
}

// box lets gob carry a nil pointer.
type box[T any] struct{ Value T }

func encode[T any](value T) ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(box[T]{value})
	return b.Bytes(), err
}

func decode[T any](data []byte) (T, error) {
	var b box[T]
	err := gob.NewDecoder(bytes.NewReader(data)).Decode(&b)
	return b.Value, err
}
