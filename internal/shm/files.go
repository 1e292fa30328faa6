package shm

import (
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

const (
	maxMessage = 256
	maxFiles   = 4
)

// Files are descriptors that a peer has passed.
type Files []int

// Close closes them all.
func (f Files) Close() {
	for _, fd := range f {
		unix.Close(fd)
	}
}

// SendFiles sends a short message, and copies of some descriptors.
func SendFiles(c *net.UnixConn, message []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := c.WriteMsgUnix(message, rights, nil)
	return err
}

// ReceiveFiles receives what [SendFiles] or [Refuse] sent.
func ReceiveFiles(c *net.UnixConn) (message []byte, files Files, err error) {
	message, oob := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, oobLen, flags, _, err := c.ReadMsgUnix(message, oob)
	if err != nil {
		return nil, nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(oob[:oobLen]); len(messages) > 0 {
		files, _ = unix.ParseUnixRights(&messages[0]) // any other message leaves files empty
	}
	for _, fd := range files {
		hosted.Mark(fd)
	}
	if flags&unix.MSG_CTRUNC != 0 {
		files.Close()
		return nil, nil, fmt.Errorf("receive shared memory: %w; raise ulimit -n", unix.EMFILE)
	}
	return message[:n], files, nil
}
