package restart

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

// askHolder speaks the frozen protocol as docs/formats/holder.md gives it, with none of the
// product's code. It returns the keys and the descriptors that the replies carry.
func askHolder(socket string, request byte, key string, descriptors ...int) (keys []string, held []int, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	message := binary.LittleEndian.AppendUint16([]byte{'f', 'n', 'f', 'h', 1, request}, uint16(len(key)))
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	// A holder that refuses its peer may have hung up already. Its reason can still be read.
	if _, _, err := conn.WriteMsgUnix(append(message, key...), rights, nil); err != nil && !errors.Is(err, unix.EPIPE) {
		return nil, nil, err
	}
	for {
		reply, body, held, err := readHolderReply(conn)
		switch {
		case err != nil || reply == 'd':
			return keys, held, err
		case reply != 'k':
			return nil, nil, fmt.Errorf("the holder answered %q: %s", reply, body)
		}
		keys = append(keys, string(body))
	}
}

func readHolderReply(conn *net.UnixConn) (reply byte, body []byte, held []int, err error) {
	header, control := make([]byte, 8), make([]byte, unix.CmsgSpace(16*4))
	length, controlLength, _, _, err := conn.ReadMsgUnix(header, control)
	if err != nil {
		return 0, nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlLength])
	if len(messages) > 0 {
		held, err = unix.ParseUnixRights(&messages[0])
	}
	_, headerErr := io.ReadFull(conn, header[length:])
	body = make([]byte, binary.LittleEndian.Uint16(header[6:]))
	_, bodyErr := io.ReadFull(conn, body)
	return header[5], body, held, errors.Join(err, headerErr, bodyErr)
}

func closeAll(descriptors []int) {
	for _, fd := range descriptors {
		_ = unix.Close(fd)
	}
}
