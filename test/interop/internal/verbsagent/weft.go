//go:build interop

package verbsagent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

const (
	agentArg = "verbs-agent"
	qkey     = 0x11111111
)

// What Weft's agent puts in the requests that have these fields.
const (
	Immediate = 0x01020304
	Operand   = 0x1122334455667788
)

// Main returns at once in a test process. In an agent it serves the test's requests and then exits.
func Main() {
	if len(os.Args) != 3 || os.Args[1] != agentArg {
		return
	}
	if err := serve(os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// A server is Weft's agent. Its objects last until the process ends, and its waits
// until the test, whose own are bounded, kills it.
type server struct {
	test *bufio.ReadWriter
	args *strings.Reader // what is left of the current request

	device *verbs.Device
	pd     *verbs.PD
	cq     *verbs.CQ
	mr     *verbs.MR
	qp     *verbs.QP

	listener *cm.Listener
	request  *cm.Request
	conn     *cm.Conn

	ah        verbs.AH
	remoteQPN uint32
}

func serve(testAddr string) error {
	test, err := net.Dial("tcp", testAddr)
	if err != nil {
		return err
	}
	s := &server{test: bufio.NewReadWriter(bufio.NewReader(test), bufio.NewWriter(test))}
	if err := s.open(); err != nil {
		return err
	}
	handlers := map[string]func() error{
		"region": s.region, "store": s.store, "load": s.load,
		"listen": s.listen, "next": s.next, "accept": s.accept, "reject": s.reject, "dial": s.dial,
		"query": s.query, "disconnect": s.disconnect, "end": s.end,
		"receive": s.receive, "post": s.post, "poll": s.poll,
		"rnr-naks": s.rnrNaks, "datagram": s.datagram, "aim": s.aim,
	}
	for s.test.Flush() == nil {
		line, err := s.test.ReadString('\n')
		if err != nil {
			break
		}
		verb, args, _ := strings.Cut(strings.TrimSpace(line), " ")
		s.args = strings.NewReader(args)
		if err := handlers[verb](); err != nil {
			fmt.Fprintln(s.test, "error", err)
		}
	}
	return nil // the test has hung up
}

func (s *server) open() (err error) {
	if s.device, err = verbs.Open(""); err != nil {
		return err
	}
	if s.pd, err = s.device.NewPD(); err != nil {
		return err
	}
	if s.cq, err = s.device.NewCQ(256); err != nil {
		return err
	}
	s.mr, err = s.pd.Register(make([]byte, MemorySize), verbs.LocalWrite|verbs.RemoteAccess)
	return err
}

// scan panics on a request that the client in this package cannot have written.
func (s *server) scan(values ...any) {
	if _, err := fmt.Fscan(s.args, values...); err != nil {
		panic(err)
	}
}

// answer says "ok" unless err is set.
func (s *server) answer(err error, values ...any) error {
	if err == nil {
		_, err = fmt.Fprintln(s.test, append([]any{"ok"}, values...)...)
	}
	return err
}

func (s *server) region() error { return s.answer(nil, s.mr.Addr(), s.mr.RKey()) }

func (s *server) store() error {
	_, err := io.ReadFull(s.test, s.mr.Bytes())
	return s.answer(err)
}

func (s *server) load() error {
	_, err := fmt.Fprintf(s.test, "ok\n%s", s.mr.Bytes())
	return err
}

func (s *server) scanAddr() string {
	var ip, port string
	s.scan(&ip, &port)
	return net.JoinHostPort(ip, port)
}

func (s *server) listen() (err error) {
	s.listener, err = cm.Config{Device: s.device}.Listen(s.scanAddr())
	return s.answer(err)
}

func (s *server) next() (err error) {
	if s.request, err = s.listener.Next(context.Background()); err != nil {
		return err
	}
	return s.answer(nil, private(s.request.PrivateData()))
}

func (s *server) prepare() (params cm.Params, err error) {
	s.scan(&params.IRD, &params.ORD, (*private)(&params.PrivateData))
	s.qp, err = s.pd.NewQP(verbs.QPConfig{SendCQ: s.cq})
	params.QP = s.qp
	return params, err
}

func (s *server) accept() error {
	params, err := s.prepare()
	if err == nil {
		s.conn, err = s.request.Accept(context.Background(), params)
	}
	return s.answer(err)
}

func (s *server) reject() error {
	var data private
	s.scan(&data)
	return s.answer(s.request.Reject(data))
}

func (s *server) dial() error {
	params, err := s.prepare()
	if err != nil {
		return err
	}
	s.conn, err = cm.Dial(context.Background(), s.scanAddr(), params)
	rejection, rejected := errors.AsType[*cm.RejectError](err)
	switch refused := errors.Is(err, syscall.ECONNREFUSED); {
	case err == nil:
		return s.answer(nil, Accepted, private(s.conn.PrivateData()))
	case rejected && !refused:
		return s.answer(nil, Rejected, private(rejection.PrivateData))
	case refused && !rejected:
		return s.answer(nil, Refused, private(nil))
	}
	return err
}

func (s *server) query() error {
	ird, ord := s.conn.ReadLimits()
	return s.answer(nil, int(s.qp.Attr().State), ird, ord)
}

func (s *server) disconnect() error {
	s.conn.Disconnect()
	return s.answer(nil)
}

func (s *server) end() error {
	<-s.conn.Done()
	return s.answer(nil, errors.Is(s.conn.Err(), cm.ErrDisconnected), quoted(s.conn.Err().Error()))
}

func (s *server) receive() error {
	var offset, length int
	s.scan(&offset, &length)
	return s.answer(s.qp.PostRecv(verbs.RecvWR{SGL: s.mr.SGL(s.mr.Bytes()[offset:][:length])}))
}

func (s *server) post() error {
	var (
		offset, length, count int
		op                    quoted
		list                  []verbs.SendWR
	)
	wr := verbs.SendWR{Imm: Immediate, Operand: Operand, AH: s.ah, RemoteQPN: s.remoteQPN, QKey: qkey}
	s.scan(&offset, &length, &wr.RemoteAddr, &wr.RKey, &count, &op)
	for wr.Op < verbs.OpRecv && wr.Op.String() != string(op) {
		wr.Op++
	}
	for i := range count {
		wr.SGL = s.mr.SGL(s.mr.Bytes()[offset+i*length:][:length])
		list = append(list, wr)
		wr.RemoteAddr += uint64(length)
	}
	return s.answer(s.qp.PostSend(list...))
}

func (s *server) poll() error {
	var wc [1]verbs.WC
	_, err := s.cq.Wait(context.Background(), wc[:])
	return s.answer(err, int(wc[0].Status), wc[0].Len, quoted(fmt.Sprint(wc[0].Err)))
}

func (s *server) rnrNaks() error { return s.answer(nil, s.device.Counters().RNRNaksReceived) }

func (s *server) scanGID() verbs.GID {
	var text string
	s.scan(&text)
	return verbs.GIDOf(netip.MustParseAddr(text))
}

func (s *server) datagram() (err error) {
	if s.qp, err = s.pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: s.cq}); err != nil {
		return err
	}
	attr := s.qp.AttrFor(verbs.Endpoint{})
	attr.QKey = qkey
	if err := s.qp.BringUp(attr); err != nil {
		return err
	}
	return s.answer(s.qp.AttachMulticast(s.scanGID()), s.qp.Endpoint().GID, s.qp.Num())
}

func (s *server) aim() (err error) {
	s.ah, err = s.pd.NewAH(verbs.AHAttr{GID: s.scanGID()})
	s.scan(&s.remoteQPN)
	return s.answer(err)
}
