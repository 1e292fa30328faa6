package perf

import (
	"context"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var patient = StressConfig{Timeout: time.Minute}

func randomLoopback() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

type outcome struct {
	result *StressResult
	err    error
}

// startPassive runs a passive end, and returns options that reach it.
func startPassive(t *testing.T, cfg StressConfig) (stress.Options, <-chan outcome) {
	t.Helper()
	listener := must(ListenStress(netip.AddrPortFrom(randomLoopback(), 0), cfg))(t)
	done := make(chan outcome, 1)
	go func() {
		var o outcome
		var run *Stress
		if run, o.err = listener.Accept(t.Context(), func(stress.Options) error { return nil }); o.err == nil {
			o.result, o.err = run.Run(t.Context(), func(*StressSample) {})
		}
		done <- o
	}()
	return stress.Options{
		Passive: listener.Addr().Addr(), Port: listener.Addr().Port(), Active: randomLoopback(),
		Tasks: 1, Depth: 1, RequestSize: 1024, AckSize: 100, Verify: true, CongestionMonitor: true,
		RDMA: stress.DefaultRDMAOptions(),
	}, done
}

func TestBothEndsCountTheSameDatagrams(t *testing.T) {
	t.Parallel()
	o, passive := startPassive(t, patient)
	o.Tasks, o.Depth = 2, 3
	run := must(DialStress(t.Context(), o, patient))(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ours := must(run.Run(ctx, func(s *StressSample) {
		if s.RequestsSent > 0 && s.RequestsReceived > 0 {
			stop()
		}
	}))(t)
	theirs := <-passive
	// Every request is answered, so each end receives one datagram for each request of either.
	if theirs.err != nil || theirs.result.Checked != ours.Checked || ours.Measured.RTT.Count() == 0 {
		t.Errorf("checked %d here and %d there (%v), with %d round trips", ours.Checked, theirs.result.Checked, theirs.err, ours.Measured.RTT.Count())
	}
}

func TestRunEndsWellWithASilentControlConnection(t *testing.T) {
	t.Parallel()
	for _, transfer := range []uint32{0, 4096} {
		o, passive := startPassive(t, patient)
		o.Tasks, o.RDMA.Size = 2, transfer
		run := must(DialStress(t.Context(), o, patient))(t)
		cutOff := run.control.conn
		t.Cleanup(func() { _ = cutOff.Close() })
		near, void := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, void) }()
		run.control = newControl(near)
		run.control.weft = true

		ctx, stop := context.WithCancel(t.Context())
		ours := must(run.Run(ctx, func(*StressSample) { stop() }))(t)
		stop()
		if theirs := <-passive; theirs.err != nil || theirs.result.Checked != ours.Checked {
			t.Errorf("-D %d: checked %d here and %d there (%v)", transfer, ours.Checked, theirs.result.Checked, theirs.err)
		}
	}
}

// An oracle plays Oracle's active end, one datagram at a time.
type oracle struct {
	*testing.T
	options stress.Options
	control net.Conn
	conn    *rds.Conn
	seq     uint32
}

func propose(t *testing.T, from netip.Addr, o stress.Options, port uint16) net.Conn {
	t.Helper()
	control := must(new(net.Dialer).DialTCP(t.Context(), "tcp", netip.AddrPortFrom(from, 0), netip.AddrPortFrom(o.Passive, port)))(t)
	t.Cleanup(func() { _ = control.Close() })
	must(control.Write(append(o.Append(nil), byte(stress.GreetOracle))))(t)
	return control
}

func dialAsOracle(t *testing.T, o stress.Options, cfg rds.Config) *oracle {
	t.Helper()
	control := propose(t, o.Active, o, o.Port)
	answer := []byte{0xff}
	if must(io.ReadFull(control, answer))(t); answer[0] != byte(stress.GreetOracle) {
		t.Fatalf("the passive end answered %#x", answer)
	}
	conn := must(cfg.Listen(taskAddr(o.Active, o, 0).String()))(t)
	t.Cleanup(func() { _ = conn.Shutdown(t.Context()) })
	return &oracle{T: t, options: o, control: control, conn: conn}
}

func (o *oracle) nextRequest() []byte {
	o.seq++
	return datagram(stress.Header{
		Seq: o.seq - 1, Index: uint16((o.seq - 1) % o.options.Depth), Op: stress.OpRequest,
		From: o.conn.LocalAddrPort(), To: taskAddr(o.options.Passive, o.options, 0),
	}, int(o.options.RequestSize))
}

func (o *oracle) send(b []byte) {
	must(o.conn.WriteToAddrPort(b, taskAddr(o.options.Passive, o.options, 0)))(o.T)
}

func (o *oracle) receive() stress.Header {
	buf := make([]byte, rds.MaxDatagram)
	n, _, err := o.conn.ReadFromAddrPort(buf)
	h, _, parseErr := stress.ParseHeader(buf[:n], stress.IPv4)
	if err != nil || parseErr != nil {
		o.Fatal(err, parseErr)
	}
	return h
}

func TestPassiveEndJudgesOraclesRun(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		verdict string
		seconds uint32
		timeout time.Duration
		act     func(*oracle)
	}{
		{"corrupted payload: 1 of 961 bytes are wrong, the first at offset 900", 0, time.Minute, func(o *oracle) {
			request := o.nextRequest()
			request[63+900]++
			o.send(request)
		}},
		{"lost or reordered", 0, time.Minute, func(o *oracle) { o.nextRequest(); o.send(o.nextRequest()) }},
		{"nothing came from", 0, 100 * time.Millisecond, func(*oracle) {}},
		{"went away in mid-run", 1000, time.Minute, func(o *oracle) { o.send(o.nextRequest()); o.receive(); _ = o.control.Close() }},
		{"unexpected on the control connection", 0, time.Minute, func(o *oracle) {
			must(o.control.Write(stress.Notice{Kind: stress.Drained}.Append(nil)))(o.T)
		}},
	} {
		t.Run(tc.verdict, func(t *testing.T) {
			t.Parallel()
			o, passive := startPassive(t, StressConfig{Timeout: tc.timeout})
			o.Seconds = tc.seconds
			tc.act(dialAsOracle(t, o, rds.Config{}))
			wantError(t, (<-passive).err, tc.verdict)
		})
	}
}

func TestAcksResumeAfterCongestion(t *testing.T) {
	t.Parallel()
	for _, monitor := range []bool{true, false} {
		o, passive := startPassive(t, patient)
		o.OneWay, o.Depth, o.AckSize, o.CongestionMonitor = true, 200, 32<<10, monitor
		peer := dialAsOracle(t, o, rds.Config{ReceiveBuffer: 16 << 10})
		for range o.Depth {
			peer.send(peer.nextRequest())
		}
		for seq := range o.Depth {
			if h := peer.receive(); h.Op != stress.OpAck || h.Seq != seq || uint32(h.Index) != seq {
				t.Fatalf("got %+v, want ack %d", h, seq)
			}
		}
		_ = peer.control.Close()
		if end := <-passive; end.err != nil || end.result.Checked != uint64(o.Depth) {
			t.Errorf("checked %d datagrams, %v", end.result.Checked, end.err)
		}
	}
}

func TestPassiveEndRefusesBadOptions(t *testing.T) {
	t.Parallel()
	for refusal, spoil := range map[string]func(*stress.Options){
		"request size (-q) is 62":  func(o *stress.Options) { o.RequestSize = 62 },
		"ack size (-a) is 4294967": func(o *stress.Options) { o.AckSize = math.MaxUint32 },
		"depth (-d) is 0":          func(o *stress.Options) { o.Depth = 0 },
		"tasks (-t) is 65535":      func(o *stress.Options) { o.Tasks = math.MaxUint16 },
		"would be in flight":       func(o *stress.Options) { o.Tasks, o.Depth = maxTasks, maxDepth },
		"has no RDMA over TCP":     func(o *stress.Options) { o.RDMA.Size = 4096 },
		"as the active end":        func(o *stress.Options) { o.Active = o.Active.Next() },
		"as the passive end":       func(o *stress.Options) { o.Port++ },
	} {
		o, passive := startPassive(t, patient)
		spoilt := o
		spoil(&spoilt)
		if answer := must(io.ReadAll(propose(t, o.Active, spoilt, o.Port)))(t); len(answer) > 0 {
			t.Errorf("%s: answered %x", refusal, answer)
		}
		wantError(t, (<-passive).err, refusal)
	}
}

func TestPassiveEndOutlastsAPortCheck(t *testing.T) {
	t.Parallel()
	o, passive := startPassive(t, patient)
	_ = must(net.Dial("tcp", netip.AddrPortFrom(o.Passive, o.Port).String()))(t).Close()
	_ = dialAsOracle(t, o, rds.Config{}).control.Close()
	wantError(t, (<-passive).err, "went away")
}

func TestPassiveEndOutlastsAPeerThatIsNotAllowed(t *testing.T) {
	t.Parallel()
	allowed, cfg := randomLoopback(), patient
	cfg.Socket.Allow = []netip.Prefix{netip.PrefixFrom(allowed, 32)}
	o, passive := startPassive(t, cfg)
	_, err := DialStress(t.Context(), o, patient)
	wantError(t, err, "--allow leaves this end out")
	o.Active = allowed
	must(DialStress(t.Context(), o, patient))(t).discard()
	wantError(t, (<-passive).err, "went away")
}

func TestEndedEarly(t *testing.T) {
	for _, tc := range []struct {
		agreed, elapsed time.Duration
		want            bool
	}{
		{0, time.Second, false},
		{10 * time.Second, 14 * time.Second, false},
		{10 * time.Second, 12 * time.Second, true},
		{24 * time.Hour, 24*time.Hour - 10*time.Second, false},
	} {
		if got := endedEarly(tc.agreed, tc.elapsed); got != tc.want {
			t.Errorf("endedEarly(%v, %v) = %v", tc.agreed, tc.elapsed, got)
		}
	}
}

func TestTasksDoNotAllocate(t *testing.T) {
	o := stress.Options{Port: 4000, Tasks: 1, Depth: 1, RequestSize: 1024, AckSize: 63, Verify: true}
	a, b := randomLoopback(), randomLoopback()
	var tasks []*task
	for _, hosts := range [][2]netip.Addr{{a, b}, {b, a}} {
		end := &Stress{Options: o, cfg: patient, active: true}
		if err := end.bindTasks(hosts[0], hosts[1]); err != nil {
			t.Fatal(err)
		}
		tasks = append(tasks, end.tasks[0])
		t.Cleanup(func() { _ = end.tasks[0].conn.Shutdown(t.Context()) })
	}
	if err := tasks[0].resume(0); err != nil {
		t.Fatal(err)
	}
	if allocs := testing.AllocsPerRun(2000, func() {
		for _, task := range []*task{tasks[1], tasks[0]} {
			n, err := task.conn.ReadBatch(task.batch)
			if err != nil || task.handle(task.batch[:n]) != nil {
				t.Fatal("the exchange failed:", err)
			}
		}
	}); allocs > 0 {
		t.Errorf("%v allocations per exchange", allocs)
	}
}
