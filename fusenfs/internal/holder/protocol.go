// Package holder keeps descriptors open while the process that uses them restarts.
//
// The holder knows nothing of what they are. It meets plugins and other holders of any release,
// so its protocol is frozen: docs/formats/holder.md describes it. A holder that is told to stop
// stays until the descriptors are safe elsewhere: with a successor, which has copied them, or with
// a client that attends to them. succession.go has both.
//
// A Client and a holder each have one mutex, and take no other under it.
package holder

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

const (
	magic          = "fnfh"
	version        = 1
	headerSize     = len(magic) + 4 // then the version, the type and the size of the body
	maxBody        = 8 << 10
	maxDescriptors = 16
	network        = "unix"
)

type messageType byte

// A connection carries one request and its replies.
const (
	putRequest   messageType = 'P' // a key and descriptors
	getRequest   messageType = 'G' // a key
	dropRequest  messageType = 'D' // a key
	listRequest  messageType = 'L'
	writeRequest messageType = 'W' // bytes, and the descriptor to write them to
	watchRequest messageType = 'H' // is answered, and then stays open while the holder lives

	keyReply   messageType = 'k' // one for each key, before the last reply to a list
	doneReply  messageType = 'd'
	errorReply messageType = 'e' // text
)

type message struct {
	kind        messageType
	body        []byte
	descriptors []int
}

func send(conn *net.UnixConn, m message) error {
	if len(m.body) > maxBody || len(m.descriptors) > maxDescriptors {
		return fmt.Errorf("%d bytes and %d descriptors are past the limits of %d and %d", len(m.body), len(m.descriptors), maxBody, maxDescriptors)
	}
	var rights []byte
	if len(m.descriptors) > 0 {
		rights = unix.UnixRights(m.descriptors...)
	}
	data := binary.LittleEndian.AppendUint16(append([]byte(magic), version, byte(m.kind)), uint16(len(m.body)))
	data = append(data, m.body...)
	n, _, err := conn.WriteMsgUnix(data, rights, nil)
	if err == nil && n < len(data) {
		_, err = conn.Write(data[n:])
	}
	return err
}

// receive returns the next message, whose descriptors are the caller's to close.
func receive(conn *net.UnixConn) (message, error) {
	header, control := make([]byte, headerSize), make([]byte, unix.CmsgSpace(4*maxDescriptors))
	n, controlSize, flags, _, err := conn.ReadMsgUnix(header, control)
	if err != nil {
		return message{}, err
	}
	var descriptors []int
	parts, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel wrote them
	for _, part := range parts {
		rights, _ := unix.ParseUnixRights(&part) // other kinds of part carry none
		descriptors = append(descriptors, rights...)
	}
	body, err := readBody(conn, header, n)
	if err == nil && flags&unix.MSG_CTRUNC != 0 {
		err = fmt.Errorf("a message has over %d descriptors, or its receiver is at its limit of open files", maxDescriptors)
	}
	if err != nil {
		CloseAll(descriptors)
		return message{}, err
	}
	return message{kind: messageType(header[len(magic)+1]), body: body, descriptors: descriptors}, nil
}

// readBody reads the rest of a message, of whose header n bytes have come.
func readBody(conn io.Reader, header []byte, n int) ([]byte, error) {
	if _, err := io.ReadFull(conn, header[n:]); err != nil {
		return nil, err
	}
	size := binary.LittleEndian.Uint16(header[len(magic)+2:])
	switch {
	case string(header[:len(magic)]) != magic:
		return nil, errors.New("the peer does not speak the holder's protocol")
	case header[len(magic)] != version:
		return nil, fmt.Errorf("the peer speaks version %d of the holder's protocol, and this release speaks version %d", header[len(magic)], version)
	case size > maxBody:
		return nil, fmt.Errorf("a message of %d bytes is past the limit of %d", size, maxBody)
	}
	body := make([]byte, size)
	_, err := io.ReadFull(conn, body)
	return body, err
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
}

// CloseAll closes descriptors such as Get returns.
func CloseAll(descriptors []int) {
	for _, fd := range descriptors {
		_ = unix.Close(fd) // nothing was written that a failure could lose
	}
}

// checkPeer is made at both ends, since the descriptors give access to every volume.
func checkPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(controlErr, err); err != nil {
		return err
	}
	if int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("the peer is user %d, not %d; run the holder and its plugin as the same user", peer.Uid, os.Geteuid())
	}
	return nil
}
