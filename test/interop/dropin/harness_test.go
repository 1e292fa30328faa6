//go:build interop

// Package dropin tests unmodified programs under `weft run`. The tests need
// root, to make network namespaces; the programs run as another user.
//
//	eachLayout(t, func(t *testing.T, server, client site) {
//		s := server.serve(t, 18515, "ibv_rc_pingpong")
//		c := client.run(t, "ibv_rc_pingpong", server.ip.String())
//		c.carried(t, traffic{"sends": 1000})
//		s.wait(t).carried(t, traffic{"receives": 1000})
//	})
//
// Every site has a network of its own, so fixed ports do not clash.
package dropin

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
)

const (
	moduleRoot = "../../.."
	user       = 65534 // nobody: some programs need an entry in /etc/passwd
)

var prefix string // holds bin/ and lib/weft/

func TestMain(m *testing.M) {
	var err error
	if prefix, err = os.MkdirTemp("", "weft-dropin-"); err == nil {
		err = os.Chmod(prefix, 0o755)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	status := lab.Main(m)
	_ = os.RemoveAll(prefix)
	os.Exit(status)
}

var build = sync.OnceValue(func() error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "make", "-C", moduleRoot, "OUT="+prefix)
	// Git refuses to describe a checkout to root if another user owns it.
	cmd.Env = append(os.Environ(), "GOFLAGS="+os.Getenv("GOFLAGS")+" -buildvcs=false")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("make: %w\n%s", err, out)
	}
	return nil
})

// built returns the path of something that make builds, such as "bin/weft" or "lib/weft".
func built(t testing.TB, name string) string {
	t.Helper()
	if err := build(); err != nil {
		t.Fatal(err)
	}
	return filepath.Join(prefix, name)
}

// compile builds a C file in testdata, and returns a path that any user can run.
func compile(t testing.TB, source string, flags ...string) string {
	t.Helper()
	return share(t, lab.BuildC(t, "test/interop/dropin/testdata/"+source, flags...))
}

// share copies a file, such as "testdata/x.py", to where any user can read and run it.
func share(t testing.TB, file string) string {
	t.Helper()
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	shared := filepath.Join(userDir(t), filepath.Base(file))
	if err := os.WriteFile(shared, data, 0o755); err != nil {
		t.Fatal(err)
	}
	return shared
}

// userDir is t.TempDir for the programs' user. Its name is short enough to hold Unix sockets.
func userDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(prefix, "") //nolint:usetesting // only root can enter t.TempDir
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	if err := os.Chmod(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.Chown(dir, user, user); err != nil {
		t.Fatal(err)
	}
	return dir
}

// A site is a host to run programs on, and the way to run them. Its methods
// that return a site change a copy.
type site struct {
	host *lab.Host
	ip   netip.Addr // where clients find this site's servers
	home string     // the programs' HOME, TMPDIR and working directory

	env      []string
	runFlags []string
	native   bool
	hostname string
	patience time.Duration
}

// newSite makes a site of any namespace, such as lab.Linux(t).Host. It sets no WEFT_ADDR.
func newSite(t testing.TB, host *lab.Host, ip netip.Addr) site {
	t.Helper()
	return site{host: host, ip: ip, home: userDir(t), patience: lab.Patience}
}

// oneHost makes a site that has only a loopback link.
func oneHost(t testing.TB) site {
	t.Helper()
	return newSite(t, lab.Alone(t), netip.MustParseAddr("127.0.0.1"))
}

// twoHosts makes two sites on one link, each with its address in WEFT_ADDR.
func twoHosts(t testing.TB) (a, b site) {
	t.Helper()
	at := func(host *lab.Host, addr string) site {
		ip := netip.MustParseAddr(addr)
		host.AddAddr(t, netip.PrefixFrom(ip, 24))
		return newSite(t, host, ip).withEnv("WEFT_ADDR=" + addr)
	}
	hostA, hostB := lab.Pair(t)
	a, b = at(hostA, "192.0.2.1"), at(hostB, "192.0.2.2")
	hostB.AwaitReach(t, hostA, a.ip)
	return a, b
}

// eachLayout runs the subtests "one-host", in which both sites are the same, and "two-hosts".
func eachLayout(t *testing.T, test func(t *testing.T, server, client site)) {
	t.Helper()
	t.Run("one-host", func(t *testing.T) {
		s := oneHost(t)
		test(t, s, s)
	})
	t.Run("two-hosts", func(t *testing.T) {
		a, b := twoHosts(t)
		test(t, a, b)
	})
}

// withEnv adds or replaces variables, each as NAME=value.
func (s site) withEnv(env ...string) site {
	s.env = slices.Concat(s.env, env)
	return s
}

// withRunFlags adds flags of `weft run`, such as "--fault", "loss=10%".
func (s site) withRunFlags(flags ...string) site {
	s.runFlags = slices.Concat(s.runFlags, flags)
	return s
}

// withoutWeft runs programs as they are, with no `weft run` before them.
func (s site) withoutWeft() site {
	s.native = true
	return s
}

// withPatience changes how long to wait for a program's end, from [lab.Patience].
func (s site) withPatience(d time.Duration) site {
	s.patience = d
	return s
}

// withOwnName makes the site's address its host name. Open MPI names shared files after it.
func (s site) withOwnName() site {
	s.hostname = s.ip.String()
	return s
}

// command prepares a program, for a test that needs more than [site.start] gives.
// Of the test's environment it gets only WEFT_LOG; `weft` is on its PATH.
func (s site) command(t testing.TB, argv ...string) *exec.Cmd {
	t.Helper()
	line := []string{
		"setpriv", fmt.Sprint("--reuid=", user), fmt.Sprint("--regid=", user), "--clear-groups",
		"env", "-i", "HOME=" + s.home, "TMPDIR=" + s.home,
		"PATH=" + built(t, "bin") + ":/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
	}
	if level := os.Getenv("WEFT_LOG"); level != "" {
		line = append(line, "WEFT_LOG="+level)
	}
	line = append(line, s.env...)
	if !s.native {
		line = slices.Concat(line, []string{"weft", "run", "--stats"}, s.runFlags)
	}
	if s.hostname != "" {
		line = append([]string{"unshare", "--uts", "sh", "-ec", `hostname "$0"; exec "$@"`, s.hostname}, line...)
	}
	cmd := s.host.Command(t.Context(), append(line, argv...)...)
	cmd.Dir = s.home
	return cmd
}

// run runs a program, and fails the test unless it exits with status 0.
func (s site) run(t testing.TB, argv ...string) result {
	t.Helper()
	return s.start(t, argv...).wait(t)
}

// serve starts a program, and returns once it listens on a TCP port.
func (s site) serve(t testing.TB, port int, argv ...string) *program {
	t.Helper()
	p := s.start(t, argv...)
	p.await(t, fmt.Sprint("listen on port ", port), func() bool {
		return strings.TrimSpace(s.host.Run(t, "ss", "-Hltn", fmt.Sprint("sport = :", port))) != ""
	})
	return p
}
