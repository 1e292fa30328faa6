//go:build interop

package interop

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// Two containers of one pod share a network namespace and nothing else.
func TestContainersWithEqualPIDsAndFullDevShmShareMemory(t *testing.T) {
	const size, dst = 64 << 20, "127.0.0.1:4000"
	pod := lab.Alone(t)
	weft, err := os.Open(lab.Build(t, "cmd/weft"))
	if err != nil {
		t.Fatal(err)
	}
	defer weft.Close()

	// The program comes as a descriptor, since its user may not enter the folder that it is in.
	const enter = `mount -t tmpfs -o size=4k tiny /dev/shm && head -c 4096 /dev/zero >/dev/shm/full &&
		test $$ = 1 && uid=$1 && shift && exec setpriv --reuid "$uid" --regid "$uid" --clear-groups /proc/self/fd/3 "$@"`
	contain := func(uid int, args ...string) *exec.Cmd {
		argv := []string{"unshare", "--pid", "--ipc", "--mount-proc", "--kill-child", "sh", "-c", enter, "sh", strconv.Itoa(uid)}
		cmd := pod.Command(t.Context(), append(argv, args...)...)
		cmd.ExtraFiles = []*os.File{weft}
		return cmd
	}

	want, err := io.ReadAll(io.LimitReader(fileData(), size))
	if err != nil {
		t.Fatal(err)
	}
	var got bytes.Buffer
	recvCmd, sendCmd := contain(60001, "recv", dst), contain(60002, "send", dst)
	recvCmd.Stdout, sendCmd.Stdin = &got, bytes.NewReader(want)
	recv, send := lab.Start(t, recvCmd), lab.Start(t, sendCmd)
	send.Wait(t)
	recv.Wait(t)
	if !bytes.Equal(got.Bytes(), want) {
		t.Fatalf("%d bytes arrived, and they are not the %d sent", got.Len(), size)
	}
}
