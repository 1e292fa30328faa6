package rds_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"net/rpc"
	"testing"

	"github.com/weft-rdma/weft/rds"
)

// A bout is verified traffic between two puppets, with RDMA both ways.
type bout struct {
	ends  [2]*puppet
	calls [2]*rpc.Call
}

func startBout(a, b *puppet) *bout {
	return &bout{[2]*puppet{a, b}, [2]*rpc.Call{
		a.rpc.Go("Puppet.Spar", b.addr, nil, nil),
		b.rpc.Go("Puppet.Spar", a.addr, nil, nil),
	}}
}

// advance waits for rounds that began after it was called.
func (b *bout) advance(t *testing.T) {
	t.Helper()
	goal := ask[int64](t, b.ends[0], "Rounds", 0) + 3
	eventually(t, "the traffic goes on", func() bool {
		for i, call := range b.calls {
			select {
			case <-call.Done:
				t.Fatalf("%v, toward %v: %v", b.ends[i].addr, b.ends[1-i].addr, call.Error)
			default:
			}
		}
		return ask[int64](t, b.ends[0], "Rounds", 0) >= goal
	})
}

func (b *bout) finish(t *testing.T) {
	t.Helper()
	must(t, b.ends[0].call("Enough", 0, nil))
	must(t, errors.Join((<-b.calls[0].Done).Error, (<-b.calls[1].Done).Error))
}

func (p *puppeteer) Rounds(_ int, rounds *int64) error {
	*rounds = p.rounds.Load()
	return nil
}

func (p *puppeteer) Enough(int, *int) error {
	p.enough.Store(true)
	return nil
}

// A sparring region is a counter and two slots, which the rounds use in turn.
const sparSlot = 300_000

func sparOffset(round int) int { return 8 + round%2*sparSlot }
func sparData(round int) []byte {
	return noise[round*8%rds.MaxDatagram:][:1+round*77_777%sparSlot]
}

// Spar plays rounds with a peer that does the same, until either has had enough.
func (p *puppeteer) Spar(peer netip.AddrPort, _ *int) error {
	c, mem := p.socket(), make([]byte, 8+2*sparSlot)
	if _, err := c.WriteRegion(nil, peer, mem, 0); err != nil {
		return err
	}
	_, _, cookie, err := c.ReadCookie(nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for round, last := 0, false; !last; round++ {
		last = p.enough.Load()
		err := strike(ctx, c, peer, cookie, round, last)
		if err == nil {
			var peersLast bool
			peersLast, err = parry(c, mem, round)
			last = last || peersLast
		}
		if err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
		p.rounds.Add(1)
	}
	return c.Flush(ctx)
}

// strike counts the round at the peer, writes its data with an ACK, and reads that back.
func strike(ctx context.Context, c *rds.Conn, peer netip.AddrPort, cookie rds.Cookie, round int, last bool) error {
	data, at := sparData(round), uint64(sparOffset(round))
	back, ack := make([]byte, len(data)), binary.AppendUvarint(nil, uint64(round))
	if last {
		ack = append(ack, 0)
	}
	if err := errors.Join(
		c.RDMA(&rds.Transfer{Op: rds.OpFetchAdd, Cookie: cookie, Add: 1, Silent: true, Notify: rds.NotifyAll}, nil, peer),
		c.RDMA(&rds.Transfer{Op: rds.OpWrite, Cookie: cookie, Offset: at, Local: [][]byte{data}, Notify: rds.NotifyAll}, ack, peer),
		c.RDMA(&rds.Transfer{Op: rds.OpRead, Cookie: cookie, Offset: at, Local: [][]byte{back}, Silent: true, Notify: rds.NotifyAll}, nil, peer),
	); err != nil {
		return err
	}
	done, err := awaitCompletions(ctx, c, 3)
	if err != nil {
		return err
	}
	if err := errors.Join(done[0].Err, done[1].Err, done[2].Err); err != nil {
		return err
	}
	if done[0].Old != uint64(round) {
		return fmt.Errorf("the peer's counter was %d", done[0].Old)
	}
	return difference("what was read back", back, data)
}

// parry reads the peer's ACK, and checks that its data came first.
func parry(c *rds.Conn, mem []byte, round int) (last bool, err error) {
	ack, want := make([]byte, 16), binary.AppendUvarint(nil, uint64(round))
	n, _, err := c.ReadFromAddrPort(ack)
	if err != nil {
		return false, err
	}
	if !bytes.HasPrefix(ack[:n], want) {
		return false, fmt.Errorf("got ACK %x, want %x", ack[:n], want)
	}
	data := sparData(round)
	return n > len(want), difference("memory at the ACK", mem[sparOffset(round):][:len(data)], data)
}
