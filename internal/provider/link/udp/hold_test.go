package udp

import (
	"net"
	"sync"
	"testing"
)

func burst(dst uint32, count int) (list []arrival) {
	for range count {
		list = append(list, unicast(dst, 4096))
	}
	return list
}

func TestBurstsLargerThanTheSocketLoseNothing(t *testing.T) {
	const count = 200
	to := openDevice(t, "127.0.0.1")
	var senders sync.WaitGroup
	defer senders.Wait()
	var lists [len(to.qps)][]arrival
	to.qps[0].Enter() // the receiver stands still until a sender is held
	resume := sync.OnceFunc(func() { to.qps[0].Leave(nil) })
	defer resume()
	for i := range lists {
		from := openDevice(t, "127.0.0.1")
		l := from.To(to.addr.Addr())
		lists[i] = burst(to.qpn(i), count)
		taken := send(l, from.qps[0], lists[i]...)
		if taken == count {
			t.Fatal("the sender was not held")
		}
		senders.Go(func() { sendAll(t, l, from.qps[0], lists[i][taken:]...) })
	}
	resume()
	for i, list := range lists {
		to.qps[i].expect(t, list...)
	}
}

func TestDeafPeerHoldsOnlyItsOwnSenderAndNotForEver(t *testing.T) {
	deaf, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer deaf.Close()
	a, b := openDevice(t, "127.0.0.1"), openDevice(t, "127.0.0.1")
	l, list := a.To(b.addr.Addr()), burst(uint32(deaf.LocalAddr().(*net.UDPAddr).Port)<<8, 100)
	if send(l, a.qps[0], list...) == len(list) {
		t.Fatal("the sender was not held")
	}
	other := unicast(b.qpn(0), 8)
	send(l, a.qps[1], other)
	b.qps[0].expect(t, other)
	sendAll(t, l, a.qps[0], list...)
	if a.out.timer.Stop() {
		t.Error("the timer runs while nobody is held")
	}
}
