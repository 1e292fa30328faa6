// Package control serves tools that connect queue pairs by hand, swapping their
// numbers over a TCP connection of their own: the control connection.
package control

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/verbs"
)

// DeviceConfig returns the settings with which a device reaches the peer of c, a
// TCP connection. If that is another host and WEFT_ADDR is unset, the device takes
// c's local address. Otherwise it has the defaults.
func DeviceConfig(c net.Conn) (verbs.Config, error) {
	if strings.TrimSpace(os.Getenv("WEFT_ADDR")) != "" {
		return verbs.Config{}, nil
	}
	peer := Host(c.RemoteAddr())
	switch local, err := sock.IsLocal(peer); {
	case err != nil:
		return verbs.Config{}, fmt.Errorf("find out whether %v is this host: %w", peer, err)
	case local:
		return verbs.Config{}, nil
	}
	own := Host(c.LocalAddr())
	if own.Is6() && own.IsLinkLocalUnicast() {
		return verbs.Config{}, fmt.Errorf("the connection with %v is link-local; use another address of the server, or set WEFT_ADDR at both ends", peer)
	}
	return verbs.Config{Addr: own.String()}, nil
}

// Host returns the IP address of one end of a TCP connection.
func Host(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}
