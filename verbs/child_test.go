package verbs_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// The test binary is its own child process when this variable is set.
const childVariable = "WEFT_TEST_CHILD"

// A process is the other one: the child to its parent, and the parent to its child.
type process struct {
	t      *rig.T
	hears  *json.Decoder
	tells  *json.Encoder
	cmd    *exec.Cmd // nil for the parent
	output bytes.Buffer
}

// startChild runs the current test again in a new process, where this call plays
// role and never returns. So it must be the test's first step.
func startChild(t *rig.T, role func(parent *process)) *process {
	if os.Getenv(childVariable) != "" {
		role(&process{t: t, hears: json.NewDecoder(os.Stdin), tells: json.NewEncoder(os.NewFile(3, "parent"))})
		os.Exit(0)
	}
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Testing().Name()), "/", "$/^") + "$"
	child := &process{t: t, cmd: exec.Command(os.Args[0], "-test.run", only)}
	child.cmd.Env = append(os.Environ(), childVariable+"=1", "WEFT_LOG=", "GORACE=atexit_sleep_ms=0")
	child.cmd.Stdout, child.cmd.Stderr = &child.output, &child.output
	toChild, err := child.cmd.StdinPipe()
	t.Must(err)
	fromChild, childsEnd, err := os.Pipe()
	t.Must(err)
	t.Own(fromChild.Close)
	child.cmd.ExtraFiles = []*os.File{childsEnd}
	deadline, _ := t.Context().Deadline()
	t.Must(errors.Join(child.cmd.Start(), childsEnd.Close(), fromChild.SetDeadline(deadline)))
	child.hears, child.tells = json.NewDecoder(fromChild), json.NewEncoder(toChild)
	t.Cleanup(func() {
		child.kill()
		if child.output.Len() > 0 {
			t.Errorf("the child was not quiet:\n%s", &child.output)
		}
	})
	return child
}

func (p *process) tell(value any) {
	p.t.Helper()
	p.t.Must(p.tells.Encode(value))
}

func (p *process) hear(value any) {
	p.t.Helper()
	p.t.Must(p.hears.Decode(value))
}

// meet returns once the other process has called it too.
func (p *process) meet() {
	p.t.Helper()
	p.tell(true)
	p.hear(new(bool))
}

// finishes waits for the child to play its role to the end.
func (p *process) finishes() {
	p.t.Helper()
	p.t.WantError(p.hears.Decode(new(any)), io.EOF)
	p.t.Must(p.cmd.Wait())
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended already
	_ = p.cmd.Wait()
}

// stop returns once every thread of the child has stopped.
func (p *process) stop() {
	p.t.Must(p.cmd.Process.Signal(syscall.SIGSTOP))
	p.t.Eventually("the child stops", func() bool {
		return unix.Waitid(unix.P_PID, p.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil) == nil
	})
}

// A card is what one process tells the other about its end.
type card struct {
	Endpoint verbs.Endpoint
	Listener string
	Addr     uint64
	RKey     uint32
}

// A session is one process's end of a connection to the other, with a region that the other may use.
type session struct {
	*rig.End
	region *rig.Buffer
	peer   card
}

const regionSize = 2 * mib

// connect is called by both processes.
func (p *process) connect(tune ...rig.Tuning) *session {
	t := p.t
	t.Helper()
	s := &session{End: t.Host().End(verbs.QPConfig{})}
	s.region = s.Buffer(regionSize)
	own := card{Endpoint: s.QP.Endpoint(), Addr: s.region.Addr(), RKey: s.region.RKey()}
	var listener *cm.Listener
	if t.Target.Listen != "" && p.cmd == nil {
		listener = s.Listen(cm.SpaceTCP, t.Target.Listen)
		own.Listener = listener.Addr().String()
	}
	p.tell(own)
	p.hear(&s.peer)
	switch {
	case listener != nil:
		s.Conn = t.Keep(listener.Accept(t.Context(), cm.Params{QP: s.QP}))
	case s.peer.Listener != "":
		s.Conn = t.Keep(cm.Dial(t.Context(), s.peer.Listener, cm.Params{QP: s.QP}))
	default:
		s.BringUp(s.peer.Endpoint, tune...)
	}
	p.meet()
	return s
}

// request is for the start of the peer's region.
func (s *session) request(op verbs.Opcode, sgl []verbs.SGE) verbs.SendWR {
	return verbs.SendWR{Op: op, SGL: sgl, RemoteAddr: s.peer.Addr, RKey: s.peer.RKey}
}
