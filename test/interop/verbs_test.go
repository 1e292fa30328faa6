//go:build interop

package interop

import (
	"bytes"
	"crypto/rand"
	"sync/atomic"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/verbs"
)

type (
	verbsAgent = verbsagent.Agent
	request    = verbsagent.Request
	offer      = verbsagent.Offer
)

// Transfers start here, off any boundary and apart, with room after them for 1 MiB.
const (
	sourceOffset = 4093
	targetOffset = 1001
)

var (
	usualOffer = offer{IRD: 8, ORD: 8}
	portsUsed  atomic.Uint32
)

// freshPort is below the ephemeral ports, and spares tests their forerunners' closing connections.
func freshPort() uint16 { return uint16(21000 + portsUsed.Add(1)) }

func randomBytes(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}

// connect checks that each end gets the other's private data. It ends with a
// message from the client, since iWARP lets the server send only after one.
func connect(t *testing.T, client, server *verbsAgent, asked, granted offer) {
	t.Helper()
	port := freshPort()
	server.Listen(port)
	wait := client.Dial(server.IP, port, asked)
	if got := server.Next(); !bytes.Equal(got, asked.PrivateData) {
		t.Fatalf("%v got a request with the private data %x, want %x", server, got, asked.PrivateData)
	}
	server.Accept(granted)
	if outcome, got := wait(); outcome != verbsagent.Accepted || !bytes.Equal(got, granted.PrivateData) {
		t.Fatalf("%v was %s with the private data %x, want accepted with %x", client, outcome, got, granted.PrivateData)
	}
	barrier(client, server)
}

// barrier returns once all that from has posted is placed, by sending an empty message after it.
func barrier(from, to *verbsAgent) {
	to.Receive(0, 0)
	from.Post(request{Op: verbs.OpSend})
	from.Complete()
	to.Complete()
}

// scramble fills an agent's region, and returns what it holds.
func scramble(a *verbsAgent) []byte {
	memory := randomBytes(verbsagent.MemorySize)
	a.Store(memory)
	return memory
}

func checkMemory(t *testing.T, a *verbsAgent, want []byte) {
	t.Helper()
	for i, b := range a.Load() {
		if b != want[i] {
			t.Fatalf("byte %d of %v's region is %#02x, want %#02x", i, a, b, want[i])
		}
	}
}

// move has from do count Sends, Writes or Reads of size bytes at once, and checks every byte of both regions.
func move(t *testing.T, from, to *verbsAgent, op verbs.Opcode, size, count int) {
	t.Helper()
	local, remote := scramble(from), scramble(to)
	receives := 0
	if op == verbs.OpSend {
		receives = count
	}
	for i := range receives {
		to.Receive(targetOffset+i*size, size+1)
	}
	from.Post(request{Op: op, Offset: sourceOffset, Len: size, Remote: to.Region.Plus(targetOffset), Repeats: count - 1})
	for range count {
		from.Complete()
	}
	for range receives {
		if got := to.Complete(); got != size {
			t.Fatalf("%v received %d bytes, want %d", to, got, size)
		}
	}
	barrier(from, to)

	if here, there := local[sourceOffset:][:size*count], remote[targetOffset:][:size*count]; op == verbs.OpRead {
		copy(here, there)
	} else {
		copy(there, here)
	}
	checkMemory(t, from, local)
	checkMemory(t, to, remote)
}

// badKey names a place in an agent's region with a key that it never gave out.
func badKey(a *verbsAgent) verbsagent.Remote {
	return verbsagent.Remote{Addr: a.Region.Addr, RKey: a.Region.RKey ^ 0x00A5_5A00}
}
