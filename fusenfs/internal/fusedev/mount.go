package fusedev

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"fusenfs.io/csi/fusenfs/doctor"
	"fusenfs.io/csi/fusenfs/options"
)

const subtype = "fusenfs"

// FSType is how the mount table shows these mounts.
const FSType = "fuse." + subtype

const maxWrite = 1 << 20

// Mount mounts a new connection on dir. Calls on it wait until Serve.
func Mount(config Config, source, dir string, o options.Mount) (*Conn, error) {
	mount := mountDirectly
	if ThroughHelper() {
		mount = mountThroughHelper
	}
	device, err := mount(source, dir, o, config.ServerChecks)
	if err != nil {
		return nil, err
	}
	c, err := newConn(config, device)
	if err != nil {
		return nil, errors.Join(err, unix.Close(device), Detach(dir))
	}
	if err := c.handshake(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the FUSE connection on %s: %w", dir, err), c.Close(), Detach(dir))
	}
	return c, nil
}

// kernelOptions are those that do not depend on who mounts.
func kernelOptions(o options.Mount, serverChecks bool) []string {
	words := []string{fmt.Sprint("max_read=", maxWrite)}
	if !serverChecks {
		words = append(words, "default_permissions")
	}
	return append(words, o.SELinux...)
}

func mountDirectly(source, dir string, o options.Mount, serverChecks bool) (device int, err error) {
	device, err = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return -1, doctor.ExplainMount(fmt.Errorf("open /dev/fuse: %w", err))
	}
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV)
	if o.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	if o.NoExec {
		flags |= unix.MS_NOEXEC
	}
	data := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,allow_other,%s",
		device, unix.S_IFDIR, os.Geteuid(), os.Getegid(), strings.Join(kernelOptions(o, serverChecks), ","))
	switch err = unix.Mount(source, dir, FSType, flags, data); {
	case err == nil:
		return device, nil
	case errors.Is(err, unix.EINVAL) && len(o.SELinux) > 0:
		err = fmt.Errorf("mount FUSE on %s: %w; check that SELinux is on and knows %s", dir, err, strings.Join(o.SELinux, ","))
	default:
		err = doctor.ExplainMount(fmt.Errorf("mount FUSE on %s: %w", dir, err))
	}
	return -1, errors.Join(err, unix.Close(device))
}

// Detach takes the topmost mount off dir, without waiting for its users or its server.
func Detach(dir string) (err error) {
	if ThroughHelper() {
		err = runHelper(exec.Command(fusermount, "-u", "-z", "--", dir))
	} else {
		err = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	}
	if err != nil {
		return fmt.Errorf("unmount %s: %w", dir, err)
	}
	return nil
}

// handshake answers INIT, which mount(2) has queued, and saves it for successors.
func (c *Conn) handshake() error {
	const patience = 10 * time.Second
	c.tag = rand.Uint64() | 1
	taken := c.readers.slots.take(0)
	defer c.readers.slots.release(taken)
	n, err := unix.Read(c.device, taken.buffer())
	for deadline := time.Now().Add(patience); errors.Is(err, unix.EAGAIN) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
		n, err = unix.Read(c.device, taken.buffer())
	}
	if err != nil {
		return err
	}
	init := taken.buffer()[:n]
	reply, err := c.initialize(*c.config.FS.FUSEOptions(), init)
	if err != nil {
		return err
	}
	saved := binary.LittleEndian.AppendUint64(nil, c.tag)
	saved = binary.LittleEndian.AppendUint64(saved, (*fuse.InitOut)(unsafe.Pointer(&reply[outHeaderSize])).Flags64())
	if _, err := c.config.State.Put(connectionKind, append(saved, init...)); err != nil {
		return err
	}
	_, err = unix.Write(c.device, reply)
	return err
}

// initialize makes the protocol server, which learns from INIT how to parse later requests.
func (c *Conn) initialize(o fuse.MountOptions, init header) (reply []byte, err error) {
	o.MaxWrite, o.PanicHandler = min(o.MaxWrite, maxWrite), repanic
	o.Logger = slog.NewLogLogger(c.config.Log.Handler(), slog.LevelWarn)
	if init.opcode() != opInit {
		return nil, fmt.Errorf("the first FUSE request is %s, not INIT", operationName(init.opcode()))
	}
	c.server = fuse.NewProtocolServer(lender{c.config.FS, c}, &o)
	reply = make([]byte, replyOverhead)
	n, status := c.server.HandleRequest([][]byte{init}, [][]byte{reply})
	if !status.Ok() || errnoOf(reply) != 0 {
		return nil, errors.New("this kernel's version of FUSE is not supported")
	}
	return reply[:n], nil
}
