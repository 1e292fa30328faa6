//go:build interop

package interop

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/testcert"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A console is a program whose input the test types, and whose two outputs go to one file.
type console struct {
	t      *testing.T
	stdin  io.Writer
	output string
}

func startConsole(t *testing.T, h *lab.Host, argv ...string) console {
	t.Helper()
	output := filepath.Join(t.TempDir(), "output")
	cmd := h.Command(t.Context(), append([]string{"sh", "-c", `exec "$@" >"$0" 2>&1`, output}, argv...)...)
	stdin, err := cmd.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	lab.Start(t, cmd)
	c := console{t, stdin, output}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%v printed %q", argv[:2], c.printed())
		}
	})
	return c
}

func (c console) printed() string {
	text, _ := os.ReadFile(c.output) // missing at first
	return string(text)
}

func (c console) await(text string) {
	c.t.Helper()
	lab.Await(c.t, strconv.Quote(text), func() bool { return strings.Contains(c.printed(), text) })
}

func (c console) send(b []byte) {
	c.t.Helper()
	if _, err := c.stdin.Write(b); err != nil {
		c.t.Fatal(err)
	}
}

func frameBytes(f wire.Frame) []byte {
	b := make([]byte, wire.FrameLen)
	f.Put(b)
	return b
}

// An opensslPeer is OpenSSL as the node at r.toIP, facing Weft at r.fromIP. The lower address dials.
type opensslPeer struct {
	route
	ssl, weft console
}

func startOpenSSL(t *testing.T, r route, weftLeaf, sslLeaf testcert.Leaf, sslFlags ...string) opensslPeer {
	t.Helper()
	dir, weft := t.TempDir(), lab.Build(t, "cmd/weft")
	weftFlags, files := weftLeaf.Write(dir, "weft").Flags(), sslLeaf.Write(dir, "openssl")
	sslFlags = append(sslFlags, "-cert", files.Cert, "-key", files.Key, "-CAfile", files.CA, "-verify_return_error", "-verify_ip", r.fromIP.String())
	p := opensslPeer{route: r}
	client, server := connection(r.fromIP, r.toIP)
	p.weft = startConsole(t, r.from, append([]string{weft, "node", r.fromIP.String()}, weftFlags...)...)
	p.weft.await("is up")
	if client == r.toIP {
		p.ssl = startConsole(t, r.to, append([]string{"openssl", "s_client", "-connect", server.String()}, sslFlags...)...)
		p.ssl.send(p.hello().Bytes())
		return p
	}
	p.ssl = startConsole(t, r.to, append([]string{"openssl", "s_server", "-accept", server.String(), "-Verify", "1"}, sslFlags...)...)
	p.ssl.await("ACCEPT")
	startConsole(t, r.from, weft, "rds-ping", "-I", r.fromIP.String(), r.toIP.String()) // gives the node a reason to dial
	return p
}

func (p opensslPeer) hello() wire.Hello {
	return wire.Hello{Incarnation: 1, Connection: 1, From: p.toIP, To: p.fromIP}
}

// greet finishes the exchange of hellos.
func (p opensslPeer) greet() {
	from, to := p.fromIP.As16(), p.toIP.As16()
	p.ssl.await(string(from[:]) + string(to[:]))
	if p.toIP.Less(p.fromIP) {
		p.ssl.send([]byte{wire.Commit})
	} else {
		p.ssl.send(p.hello().Bytes())
	}
}

func (p opensslPeer) ping(token uint32) {
	p.ssl.send(frameBytes(wire.Frame{Kind: wire.Ping, SrcPort: 4000, Seq: token}))
	p.ssl.await(string(frameBytes(wire.Frame{Kind: wire.Pong, SrcPort: 4000, Seq: token})))
}

func TestTLSWithOpenSSL(t *testing.T) {
	for _, suite := range []string{"TLS_AES_128_GCM_SHA256", "TLS_CHACHA20_POLY1305_SHA256"} {
		t.Run(suite, func(t *testing.T) {
			eachRoute(t, func(t *testing.T, r route) {
				ca := testcert.NewCA(t)
				p := startOpenSSL(t, r, ca.Issue(r.fromIP), ca.Issue(r.toIP), "-tls1_3", "-ciphersuites", suite, "-record_padding", "512", "-msg")
				p.greet()
				p.ping(1001)
				p.weft.await("peer " + r.toIP.String() + " up")
				p.ssl.send([]byte("K\n")) // both programs' command for a key update that the peer must answer
				p.ssl.await(">>> TLS 1.3, Handshake [length 0005], KeyUpdate")
				p.ping(1002)
				p.ssl.await("<<< TLS 1.3, Handshake [length 0005], KeyUpdate")
			})
		})
	}
}

func TestTLSRefusesOpenSSL(t *testing.T) {
	for name, c := range map[string]struct {
		leaf            func(*testcert.CA, netip.Addr) testcert.Leaf
		version, reason string
	}{
		"wrong address": {func(ca *testcert.CA, own netip.Addr) testcert.Leaf { return ca.Issue(own.Next().Next()) }, "-tls1_3", "], not for "},
		"expired":       {func(ca *testcert.CA, own netip.Addr) testcert.Leaf { return ca.Expired(own) }, "-tls1_3", "expired at"},
		"TLS 1.2":       {func(ca *testcert.CA, own netip.Addr) testcert.Leaf { return ca.Issue(own) }, "-tls1_2", "version"},
	} {
		t.Run(name, func(t *testing.T) {
			eachRoute(t, func(t *testing.T, r route) {
				ca := testcert.NewCA(t)
				p := startOpenSSL(t, r, ca.Issue(r.fromIP), c.leaf(ca, r.toIP), c.version)
				if r.fromIP.Less(r.toIP) {
					p.ssl.send(p.hello().Bytes())
				}
				p.weft.await(c.reason)
				if strings.Contains(p.weft.printed(), r.toIP.String()+" up") {
					t.Error("the peer came up")
				}
			})
		})
	}
}

// What the two ends of TestTLSHidesDatagramsAndRDMA exchange, each many times over.
const (
	secretDatagram = "a secret datagram;"
	secretRead     = "a secret that is Read;"
	secretWritten  = "a secret that is Written;"

	secretsPort = 4000
	secretsEnd  = "WEFT_TEST_SECRETS_END" // role, own address, peer's address, and any three TLS files, a line each
)

func TestTLSHidesDatagramsAndRDMA(t *testing.T) {
	if end := os.Getenv(secretsEnd); end != "" {
		if err := exchangeSecrets(t.Context(), strings.Split(end, "\n")); err != nil {
			t.Fatal(err)
		}
		return
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	eachRoute(t, func(t *testing.T, r route) {
		ca := testcert.NewCA(t)
		for _, secure := range []bool{false, true} { // the plain run shows that the search can succeed
			start := func(h *lab.Host, role string, own, peer netip.Addr) *lab.Process {
				end := []string{role, own.String(), peer.String()}
				if secure {
					files := ca.Issue(own).Write(t.TempDir(), role)
					end = append(end, files.Cert, files.Key, files.CA)
				}
				return lab.Start(t, h.Command(t.Context(), "env", secretsEnd+"="+strings.Join(end, "\n"),
					"sh", "-c", `exec "$0" -test.run '^TestTLSHidesDatagramsAndRDMA$' >&2`, self))
			}
			stop := r.from.Capture(t, r.toIP)
			server, client := start(r.to, "server", r.toIP, r.fromIP), start(r.from, "client", r.fromIP, r.toIP)
			client.Wait(t)
			server.Wait(t)
			file := stop()
			capture, err := os.ReadFile(file)
			if err != nil || len(capture) < len(many(secretDatagram+secretRead+secretWritten)) {
				t.Fatalf("captured %d bytes, %v", len(capture), err)
			}
			for _, secret := range []string{secretDatagram, secretRead, secretWritten} {
				if seen := bytes.Contains(capture, []byte(secret)); seen == secure {
					t.Errorf("with TLS %v, the capture holds %q: %v", secure, secret, seen)
				}
			}
		}
	})
}

func many(secret string) []byte { return bytes.Repeat([]byte(secret), 10_000) }

// exchangeSecrets is one end, run in its namespace.
func exchangeSecrets(ctx context.Context, end []string) (err error) {
	var config *tls.Config
	if files := end[3:]; len(files) > 0 {
		if config, err = rds.LoadTLS(files[0], files[1], files[2]); err != nil {
			return err
		}
	}
	c, err := rds.Config{TLS: config}.Listen(netip.AddrPortFrom(netip.MustParseAddr(end[1]), secretsPort).String())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if err := c.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		return err
	}
	peer, buf := netip.AddrPortFrom(netip.MustParseAddr(end[2]), secretsPort), make([]byte, rds.MaxDatagram)
	if end[0] == "client" {
		region := make([]byte, len(many(secretWritten)))
		copy(region, many(secretRead))
		if _, err := c.WriteRegion(many(secretDatagram), peer, region, 0); err != nil {
			return err
		}
		_, _, err := c.ReadFromAddrPort(buf)
		return errors.Join(err, wantSecret(region, secretWritten))
	}
	n, _, cookie, err := c.ReadCookie(buf)
	if err != nil {
		return err
	}
	read := make([]byte, len(many(secretRead)))
	return errors.Join(wantSecret(buf[:n], secretDatagram),
		c.RDMA(&rds.Transfer{Op: rds.OpRead, Cookie: cookie, Local: [][]byte{read}, Silent: true}, nil, peer),
		c.Flush(ctx), wantSecret(read, secretRead),
		c.RDMA(&rds.Transfer{Op: rds.OpWrite, Cookie: cookie, Local: [][]byte{many(secretWritten)}}, []byte("done"), peer))
}

func wantSecret(got []byte, secret string) error {
	if !bytes.Equal(got, many(secret)) {
		return fmt.Errorf("%q did not arrive", secret)
	}
	return nil
}
