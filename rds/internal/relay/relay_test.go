package relay

import (
	"net"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// newCall returns the two ends of a connection such as [Call] makes.
func newCall(t *testing.T) (host, guest *net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	end := func(fd int) *net.UnixConn {
		file := os.NewFile(uintptr(fd), "call")
		defer file.Close()
		c, err := net.FileConn(file)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { c.Close() })
		return c.(*net.UnixConn)
	}
	return end(fds[0]), end(fds[1])
}

func TestTermsSurviveACall(t *testing.T) {
	host, guest := newCall(t)
	want := Terms{Paths: somePaths, Allow: someAllow, Authorities: [32]byte{5: 200}, Lent: true, Incarnation: 1<<64 - 1}
	if err := Say(host, want); err != nil {
		t.Fatal(err)
	}
	if got, err := Hear[Terms](guest); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("heard %+v, %v", got, err)
	}
}

func TestAnotherVersionIsNamed(t *testing.T) {
	host, guest := newCall(t)
	if _, err := host.Write([]byte(`{"Version":99,"Value":{}}`)); err != nil {
		t.Fatal(err)
	}
	if _, err := Hear[Terms](guest); err == nil || !strings.Contains(err.Error(), "version 99") {
		t.Fatalf("got %v", err)
	}
}

func FuzzHear(f *testing.F) {
	f.Add([]byte(`{"Version":1,"Value":{"TakeOver":{"Paths":["192.0.2.1",""],"Allow":["192.0.2.0/24",""],"Authorities":[1],"Lent":true}}}`))
	f.Add([]byte(`{"Version":1,"Value":null}`))
	f.Add([]byte(`rds2 `))
	f.Fuzz(func(t *testing.T, said []byte) {
		host, guest := newCall(t)
		if _, err := guest.Write(said[:min(len(said), maxGreeting/2)]); err != nil {
			t.Fatal(err)
		}
		guest.Close()
		request, err := Hear[Request](host)
		if terms := request.TakeOver; err == nil && terms != nil {
			terms.Allows(netip.IPv6Loopback())
			if err := terms.Accept(*terms); err != nil {
				t.Fatalf("%+v differ from themselves: %v", terms, err)
			}
		}
	})
}
