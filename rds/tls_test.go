package rds_test

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/testcert"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// withTLS returns p's settings with config, which may be nil.
func (p path) withTLS(config *tls.Config) path {
	p.config.TLS = config
	return p
}

func TestTLSCarriesDatagrams(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		ca := testcert.NewCA(t)
		files := ca.Issue(p.from).Write(t.TempDir(), "node")
		loaded, err := rds.LoadTLS(files.Cert, files.Key, files.CA)
		must(t, err)
		a, b := p.withTLS(loaded).sender(t), p.withTLS(ca.Issue(p.to).Config()).receiver(t)
		const count = 3000
		sent := background(t, func() error { return stream(mixed).send(a, b.LocalAddrPort(), 0, count) })
		sentBack := background(t, func() error { return stream(mixed).send(b, a.LocalAddrPort(), 0, count) })
		gotBack := background(t, func() error { return stream(mixed).receive(a, b.LocalAddrPort(), 0, count) })
		must(t, stream(mixed).receive(b, a.LocalAddrPort(), 0, count))
		sent()
		sentBack()
		gotBack()
		if c := connection(p.from, p.to); !c.TLS || c.Connects != 1 {
			t.Errorf("got the connection %+v, want one with TLS", c)
		}
	})
}

func TestTLSCarriesRDMA(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		ca := testcert.NewCA(t)
		owner, server := p.withTLS(ca.Issue(p.from).Config()).sender(t), p.withTLS(ca.Issue(p.to).Config()).receiver(t)
		want := noise[:rds.MaxDatagram+12345]
		region, readBack, buf := make([]byte, len(want)), make([]byte, len(want)), make([]byte, 16)
		_, err := owner.WriteRegion([]byte("request"), server.LocalAddrPort(), region, 0)
		must(t, err)
		_, from, cookie, err := server.ReadCookie(buf)
		must(t, err)
		must(t, server.RDMA(&rds.Transfer{Op: rds.OpWrite, Cookie: cookie, Local: [][]byte{want[:7], want[7:]}, Silent: true}, nil, from))
		must(t, server.RDMA(&rds.Transfer{Op: rds.OpRead, Cookie: cookie, Local: [][]byte{readBack}, Fence: true}, []byte("done"), from))
		must(t, server.Flush(within(t, patience)))
		n, _, err := owner.ReadFromAddrPort(buf)
		must(t, errors.Join(err, owner.Release(cookie)))
		if string(buf[:n]) != "done" || !bytes.Equal(region, want) || !bytes.Equal(readBack, want) {
			t.Errorf("got the ACK %q, and the data written or read differs", buf[:n])
		}
	})
}

// warnings collects what nodes log about their peers.
type warnings struct {
	mu   sync.Mutex
	text strings.Builder
}

func (w *warnings) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(line)
}

func (w *warnings) mention(text string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Contains(w.text.String(), text)
}

func (w *warnings) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

// refusalTimeout is long enough for a handshake, as a rule. wantUndelivered tries again if not.
const refusalTimeout = 300 * time.Millisecond

// wantRefusal checks that nothing gets from a to b, and that a's error comes to give the reason.
func wantRefusal(t *testing.T, a, b *rds.Conn, reason string) {
	t.Helper()
	wantUndelivered(t, a, b.LocalAddrPort(), reason)
	wantSilence(t, b)
}

func wantUndelivered(t *testing.T, a *rds.Conn, dst netip.AddrPort, reason string) {
	t.Helper()
	for deadline := time.Now().Add(patience / 3); ; {
		_, err := a.WriteToAddrPort([]byte("secret"), dst)
		if err == nil {
			err = a.Flush(within(t, patience))
		}
		if report := wantReport(t, err); report.InDoubt != 0 || time.Now().After(deadline) {
			t.Fatalf("got %v, want nothing in doubt and the words %q", err, reason)
		}
		if strings.Contains(err.Error(), reason) {
			return
		}
	}
}

// Each case runs with either end as the sender, and with the sender's address lower and higher.
func TestTLSRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		bad                 func(ca *testcert.CA, own netip.Addr) *tls.Config
		goodHears, badHears string
	}{
		"other authority": {
			func(ca *testcert.CA, own netip.Addr) *tls.Config {
				return testcert.NewCA(t).Issue(own).Trusting(ca).Config()
			},
			"is not trusted", "refused this node's TLS certificate",
		},
		"expired": {
			func(ca *testcert.CA, own netip.Addr) *tls.Config {
				config := ca.Expired(own).Config()
				config.Time = testcert.Yesterday
				return config
			},
			"certificate expired at", "refused this node's TLS certificate",
		},
		"plain text": {func(*testcert.CA, netip.Addr) *tls.Config { return nil }, "does not use TLS", "uses TLS"},
	} {
		t.Run(name+" as receiver", func(t *testing.T) {
			t.Parallel()
			onEachTCPPath(t, func(t *testing.T, p path) {
				ca := testcert.NewCA(t)
				p.config.Timeout = refusalTimeout
				wantRefusal(t, p.withTLS(ca.Issue(p.from).Config()).sender(t), p.withTLS(c.bad(ca, p.to)).receiver(t), c.goodHears)
			})
		})
		t.Run(name+" as sender", func(t *testing.T) {
			t.Parallel()
			onEachTCPPath(t, func(t *testing.T, p path) {
				ca, log := testcert.NewCA(t), new(warnings)
				p.config.Timeout = refusalTimeout
				bad := p.withTLS(c.bad(ca, p.from)).sender(t)
				p.config.Logger = log.logger()
				wantRefusal(t, bad, p.withTLS(ca.Issue(p.to).Config()).receiver(t), c.badHears)
				eventually(t, "the receiver logs that its peer "+c.goodHears, func() bool { return log.mention(c.goodHears) })
			})
		})
	}
}

func TestTLSCallbackCanRevokeAndRenewalRepairs(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		ca := testcert.NewCA(t)
		revoked, renewed := ca.Issue(p.to).Certificate, ca.Issue(p.to).Certificate
		var current atomic.Pointer[tls.Certificate]
		current.Store(&revoked)
		b := p.withTLS(&tls.Config{
			RootCAs: ca.Pool(), GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil },
		}).receiver(t)
		picky := ca.Issue(p.from).Config()
		picky.VerifyConnection = func(s tls.ConnectionState) error {
			if s.PeerCertificates[0].Equal(revoked.Leaf) {
				return errors.New("on the revocation list")
			}
			return nil
		}
		patient := p.withTLS(picky).sender(t)
		p.config.Timeout = refusalTimeout
		wantRefusal(t, p.withTLS(picky).sender(t), b, "on the revocation list")
		current.Store(&renewed)
		exchange(t, patient, b)
	})
}

func TestListenRefusesAnUnfitCertificate(t *testing.T) {
	ca, host := testcert.NewCA(t), newHost()
	for want, leaf := range map[string]testcert.Leaf{"not for " + host.String(): ca.Issue(host.Next()), "expired at": ca.Expired(host)} {
		err := tryListen(rds.Config{TLS: leaf.Config()}, host)
		if wantError(t, err, syscall.EINVAL); !strings.Contains(err.Error(), want) {
			t.Errorf("%q does not say %q", err, want)
		}
	}
}

// An impostor holds a good certificate, for another address than the one that it uses.
func TestTLSRefusesACertificateForAnotherAddress(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		ca, log, elsewhere := testcert.NewCA(t), new(warnings), newHost()
		reason := fmt.Sprintf("is for [%v], not for %v", elsewhere, p.to)
		impostor := ca.Issue(elsewhere).Config()
		impostor.ServerName = p.from.String()
		p.config.Timeout, p.config.Logger = refusalTimeout, log.logger()
		a := p.withTLS(ca.Issue(p.from).Config()).sender(t)

		raw, err := sock.DialTCP(t.Context(), p.to, netip.AddrPortFrom(p.from, rds.NodePort))
		must(t, err)
		defer raw.Close()
		must(t, raw.SetDeadline(time.Now().Add(patience)))
		caller := tls.Client(raw, impostor)
		_, err = caller.Write(wire.Hello{Incarnation: 1, Connection: 1, From: p.to, To: p.from}.Bytes())
		must(t, err)
		answer, _ := io.ReadAll(caller)
		if hello, err := wire.ParseHello(answer); err != nil || hello.Rebuff != wire.BadIdentity || len(answer) != wire.HelloLen {
			t.Errorf("the impostor that called got %x, want only a refusal", answer)
		}
		eventually(t, "the log says that the certificate "+reason, func() bool { return log.mention(reason) })

		listener, err := sock.ListenTCP(netip.AddrPortFrom(p.to, rds.NodePort))
		must(t, err)
		served := background(t, func() (leak error) {
			sock.Serve(tls.NewListener(listener, impostor).Accept, func(c net.Conn) {
				defer c.Close()
				if heard, _ := io.ReadAll(c); len(heard) > 0 {
					leak = fmt.Errorf("the impostor that was called got %x", heard)
				}
			})
			return leak
		})
		defer served()
		defer listener.Close()
		wantUndelivered(t, a, netip.AddrPortFrom(p.to, 4000), reason)
	})
}

func TestAllowPicksAmongGoodCertificates(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		ca := testcert.NewCA(t)
		friend := path{from: newHost(), config: p.config}
		guarded := p.withTLS(ca.Issue(p.to).Config())
		guarded.config.Allow, p.config.Timeout = justThese(friend.from), refusalTimeout
		b, stranger := guarded.receiver(t), p.withTLS(ca.Issue(p.from).Config()).sender(t)

		_, err := b.WriteToAddrPort([]byte("out"), stranger.LocalAddrPort())
		wantError(t, err, syscall.EACCES)
		wantRefusal(t, stranger, b, "not allow")
		exchange(t, friend.withTLS(ca.Issue(friend.from).Config()).sender(t), b)
	})
}

func TestListenRefusesOtherTLSThanTheNodeHas(t *testing.T) {
	ca, host, plain := testcert.NewCA(t), newHost(), newHost()
	listen(t, rds.Config{TLS: ca.Issue(host).Config()}, anyPort(host))
	must(t, tryListen(rds.Config{TLS: ca.Issue(host).Config()}, host))
	picky := ca.Issue(host).Config()
	picky.VerifyConnection = func(tls.ConnectionState) error { return nil }
	for name, config := range map[string]*tls.Config{"none": nil, "another authority": testcert.NewCA(t).Issue(host).Config(), "a callback": picky} {
		if err := tryListen(rds.Config{TLS: config}, host); !errors.Is(err, rds.ErrNodeSettings) {
			t.Errorf("%s: got %v, want ErrNodeSettings", name, err)
		}
	}
	listen(t, rds.Config{}, anyPort(plain))
	wantError(t, tryListen(rds.Config{TLS: ca.Issue(plain).Config()}, plain), rds.ErrNodeSettings)
}

func TestRestartingANodeWhoseGuestHasNoCertificateIsNoEvent(t *testing.T) {
	ca, here, there := testcert.NewCA(t), newHost(), newHost()
	config := rds.Config{TLS: ca.Issue(there).Config()}
	node, err := config.ListenNode(there.String())
	must(t, err)
	guest := startPuppet(t, anyPort(there), rds.Config{DisableSharedMemory: true})
	c := listen(t, rds.Config{DisableSharedMemory: true, TLS: ca.Issue(here).Config()}, anyPort(here))
	events := c.PeerEvents(t.Context())
	guest.exchange(t, c)
	wantEvent(t, events, rds.PeerUp, there)

	must(t, node.Close())
	eventually(t, "the guest has noticed", func() bool { return relay.Recall(there) != 0 })
	node, err = config.ListenNode(there.String())
	must(t, err)
	defer node.Close()
	guest.exchange(t, c)
	wantNoEvent(t, events, 100*time.Millisecond)
}
