package poller

import (
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A bell is a watched descriptor whose handler wakes a sleeper.
type bell struct {
	fd      int
	sleeper *Sleeper
	rings   chan struct{}
}

func newPoller(t *testing.T) *Poller {
	p, err := New(Readable)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

func newBell(t *testing.T, p *Poller) *bell {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	b := &bell{fd, NewSleeper(), make(chan struct{}, 1)}
	err = p.Watch(fd, func() {
		if _, err := unix.Read(fd, make([]byte, 8)); err == nil {
			b.rings <- struct{}{}
			b.sleeper.Wake()
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		p.Ignore(fd)
		unix.Close(fd)
	})
	return b
}

func (b *bell) ring() { _, _ = unix.Write(b.fd, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

// A lost wake-up shows as this test's timeout.
func TestEverySleeperWakesWhoeverLeads(t *testing.T) {
	for _, sleepers := range []int{1, 2, 5} {
		p := newPoller(t)
		var wg sync.WaitGroup
		for range sleepers {
			b := newBell(t, p)
			wg.Go(func() {
				for i := range 3000 {
					switch i % 3 {
					case 0:
						go b.ring()
						p.Sleep(b.sleeper)
						<-b.rings
					case 1:
						go b.sleeper.Wake()
						p.Sleep(b.sleeper)
					default:
						p.Glance()
					}
				}
			})
		}
		wg.Wait()
	}
}

func TestHandlersRunAgainAfterTheLeaderHasLeft(t *testing.T) {
	p := newPoller(t)
	b := newBell(t, p)
	for range 20 {
		b.sleeper.Wake()
		p.Sleep(b.sleeper)
		b.ring()
		select {
		case <-b.rings:
		case <-time.After(time.Minute):
			t.Fatal("nobody took the lead")
		}
	}
}

func TestAFollowerEndsAVacancyAtOnce(t *testing.T) {
	p, s := newPoller(t), NewSleeper()
	s.Wake()
	p.Sleep(s)
	p.Follow()
	defer p.Unfollow()
	if p.Vacant() {
		t.Fatal("nobody leads while a follower waits")
	}
}
