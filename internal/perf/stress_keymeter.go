package perf

import "github.com/weft-rdma/weft/rds"

// meteredCookies is how many cookies the key-o-meters of one end remember between them.
const meteredCookies = 1 << 15

// A keyOMeter notices a cookie that its socket has issued lately. A stale copy
// of such a cookie would reach the new buffer.
type keyOMeter struct {
	recent []rds.Cookie // a ring
	next   int
	counts map[rds.Cookie]int // of those in the ring
}

func newKeyOMeter(capacity int) *keyOMeter {
	return &keyOMeter{recent: make([]rds.Cookie, capacity), counts: map[rds.Cookie]int{0: capacity}}
}

func (m *keyOMeter) record(cookie rds.Cookie) (reissued bool) {
	reissued = m.counts[cookie] > 0
	m.counts[cookie]++
	oldest := m.recent[m.next]
	if m.counts[oldest]--; m.counts[oldest] == 0 {
		delete(m.counts, oldest)
	}
	m.recent[m.next], m.next = cookie, (m.next+1)%len(m.recent)
	return reissued
}
