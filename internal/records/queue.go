// Package records queues byte records back to back in pooled memory, so that
// many can go to one system call and none costs an allocation. An empty queue
// holds no memory. Records delimit themselves: the queue only counts them.
package records

// growLimit bounds the chunks that small records share.
const growLimit = 256 << 10

// A Span measures consecutive records.
type Span struct{ Records, Bytes int }

// A Run is consecutive whole records in one chunk. Data stays valid while they
// are queued or the chunk is held.
type Run struct {
	Data    []byte
	Records int
	Chunk   *Chunk
}

// Span measures the whole run.
func (r Run) Span() Span { return Span{r.Records, len(r.Data)} }

// A position lies in a chunk, after the records that the Span measures.
type position struct {
	chunk *Chunk
	Span
}

func (s *Span) add(t Span) { s.Records, s.Bytes = s.Records+t.Records, s.Bytes+t.Bytes }
func (s *Span) sub(t Span) { s.Records, s.Bytes = s.Records-t.Records, s.Bytes-t.Bytes }

func (p *position) run() Run {
	return Run{p.chunk.buf[p.Bytes:], p.chunk.records - p.Records, p.chunk}
}

// A Queue is a FIFO of records, with a mark that divides those already sent
// from the rest. The zero value is empty. It is not safe for concurrent use.
type Queue struct {
	head, mark position
	tail       *Chunk
	all, sent  Span
}

// Len measures the whole queue.
func (q *Queue) Len() Span { return q.all }

// Sent measures the records before the mark.
func (q *Queue) Sent() Span { return q.sent }

// Append adds a record of size bytes, at most MaxSize, for the caller to fill.
func (q *Queue) Append(size int) []byte {
	c := q.tail
	if c == nil || cap(c.buf)-len(c.buf) < size {
		c = take(max(size, min(size+q.all.Bytes, growLimit)))
		q.link(c)
	}
	start := len(c.buf)
	c.buf = c.buf[:start+size]
	c.records++
	q.all.add(Span{1, size})
	return c.buf[start:]
}

// Adopt adds the records of a chunk, and takes over the caller's hold on it.
func (q *Queue) Adopt(c *Chunk) {
	q.link(c)
	q.all.add(Span{c.records, len(c.buf)})
}

func (q *Queue) link(c *Chunk) {
	if q.tail == nil {
		q.head, q.mark = position{chunk: c}, position{chunk: c}
	} else {
		q.tail.next = c
	}
	q.tail = c
}

// Front returns the first records of a queue that is not empty.
func (q *Queue) Front() Run { return q.head.run() }

// Drop removes records from the start of Front, sent or not.
func (q *Queue) Drop(s Span) {
	q.all.sub(s)
	q.sent.sub(s)
	q.head.add(s)
	if c := q.head.chunk; q.head.Records == c.records {
		q.head = position{chunk: c.next}
		if c == q.tail {
			q.tail = nil
		}
		c.Release()
	}
	if q.sent.Records <= 0 {
		q.Rewind()
	}
}

// Clear removes every record.
func (q *Queue) Clear() {
	for q.tail != nil {
		q.Drop(q.Front().Span())
	}
}

// HasUnsent reports whether any record lies after the mark.
func (q *Queue) HasUnsent() bool { return q.sent.Records < q.all.Records }

// Unsent returns the first records after the mark. There must be one.
func (q *Queue) Unsent() Run {
	if c := q.mark.chunk; q.mark.Records == c.records {
		q.mark = position{chunk: c.next}
	}
	return q.mark.run()
}

// MarkSent moves the mark past records at the start of Unsent.
func (q *Queue) MarkSent(s Span) {
	q.mark.add(s)
	q.sent.add(s)
}

// Rewind moves the mark back to the front.
func (q *Queue) Rewind() { q.mark, q.sent = q.head, Span{} }
