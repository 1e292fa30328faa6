//go:build interop

package rdsagent

import "time"

// An Exchange is verified traffic between two Weft sockets, which runs until it
// is stopped. The client sends numbered requests with cookies, and the server
// answers them in turn with a datagram, an RDMA Write, a Read and a fetch-add.
// Both check every byte, and that each thing happens once and in order.
type Exchange struct {
	Client, Server *Socket
	ask, answer    *Call
}

// StartExchange starts an exchange between two sockets that do nothing else meanwhile.
func StartExchange(client, server *Socket) *Exchange {
	return &Exchange{
		Client: client, Server: server,
		ask:    client.start("Ask", Request{Peer: server.Addr}),
		answer: server.start("Answer", Request{Peer: client.Addr}),
	}
}

// Advance waits until each exchange has completed every kind of request anew.
// It returns the longest that one has waited for a reply since its last Advance.
func Advance(exchanges ...*Exchange) (stall time.Duration) {
	calls := make([]*Call, len(exchanges))
	for i, e := range exchanges {
		calls[i] = e.Client.start("Advance", Request{})
	}
	for i, e := range exchanges {
		t := e.Client.agent.t
		t.Helper()
		select {
		case <-calls[i].done:
		case <-e.ask.done:
		case <-e.answer.done:
		}
		for _, half := range []*Call{e.answer, e.ask} {
			if half.Done() {
				t.Fatalf("%v: %s ended by itself after %d requests", half.socket, half.method, half.Wait().Count)
			}
		}
		stall = max(stall, calls[i].Wait().Stall)
	}
	return stall
}

// Stop ends the exchange in good order, and returns how many requests it completed.
func (e *Exchange) Stop() int {
	t := e.Client.agent.t
	t.Helper()
	e.Client.start("StopAsking", Request{}).Wait()
	answered, asked := e.answer.Wait().Count, e.ask.Wait().Count
	if answered != asked {
		t.Fatalf("%v made %d requests, and %v answered %d", e.Client, asked, e.Server, answered)
	}
	return asked
}

// Involves reports whether either socket is the agent's.
func (e *Exchange) Involves(a *Agent) bool { return e.Client.agent == a || e.Server.agent == a }

// Survivor returns the socket that is not the dead agent's.
func (e *Exchange) Survivor(dead *Agent) *Socket {
	if e.Client.agent == dead {
		return e.Server
	}
	return e.Client
}

// Abort closes a Weft socket at once, whatever becomes of its datagrams.
func (s *Socket) Abort() *Call { return s.start("Abort", Request{}) }

// SendCookie sends dst a cookie, and flushes.
func (s *Socket) SendCookie(dst *Socket) *Call { return s.start("SendCookie", Request{Peer: dst.Addr}) }

// WriteBlind starts an RDMA Write through a cookie that dst never sent, and flushes.
func (s *Socket) WriteBlind(dst *Socket) *Call { return s.start("WriteBlind", Request{Peer: dst.Addr}) }
