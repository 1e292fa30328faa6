// Package records queues byte records back to back in pooled memory, so that
// many can go to one system call and none costs an allocation. An empty queue
// holds no memory. Records delimit themselves: the queue only counts them.
package records

// growLimit bounds the chunks that small records share.
const growLimit = 256 << 10

// A Span measures consecutive records.
type Span struct{ Records, Bytes int }

// A Run is consecutive whole records in one chunk, which stay valid while they
// are queued or the chunk is held. It reaches to the end of the chunk, so it may
// grow with the queue. It is small enough to live in registers.
type Run struct {
	Chunk  *Chunk
	before Span // the chunk's records that precede it
}

// Data returns the records.
func (r Run) Data() []byte { return r.Chunk.buf[r.before.Bytes:] }

// Span measures them.
func (r Run) Span() Span {
	return Span{r.Chunk.records - r.before.Records, len(r.Chunk.buf) - r.before.Bytes}
}

func (s *Span) add(t Span) { s.Records, s.Bytes = s.Records+t.Records, s.Bytes+t.Bytes }
func (s *Span) sub(t Span) { s.Records, s.Bytes = s.Records-t.Records, s.Bytes-t.Bytes }

// A Queue is a FIFO of records, with a mark that divides those already sent
// from the rest. The zero value is empty. It is not safe for concurrent use.
type Queue struct {
	head, mark Run
	tail       *Chunk
	all, sent  Span
}

// Len measures the whole queue.
func (q *Queue) Len() Span { return q.all }

// Sent measures the records before the mark.
func (q *Queue) Sent() Span { return q.sent }

// Append adds a record of size bytes, at most MaxSize, for the caller to fill.
func (q *Queue) Append(size int) []byte { return q.AppendRun(Span{1, size}) }

// AppendRun is Append for several records, which stay together.
func (q *Queue) AppendRun(s Span) []byte {
	c, size := q.tail, s.Bytes
	if c == nil || cap(c.buf)-len(c.buf) < size {
		c = take(max(size, min(size+q.all.Bytes, growLimit)))
		q.link(c)
	}
	start := len(c.buf)
	c.buf = c.buf[:start+size]
	c.records += s.Records
	q.all.add(s)
	return c.buf[start:]
}

// Adopt adds the records of a chunk, and takes over the caller's hold on it.
func (q *Queue) Adopt(c *Chunk) {
	q.link(c)
	q.all.add(Span{c.records, len(c.buf)})
}

func (q *Queue) link(c *Chunk) {
	if q.tail == nil {
		q.head, q.mark = Run{Chunk: c}, Run{Chunk: c}
	} else {
		q.tail.next = c
	}
	q.tail = c
}

// Front returns the first records of a queue that is not empty.
func (q *Queue) Front() Run { return q.head }

// Drop removes records from the start of Front, sent or not.
func (q *Queue) Drop(s Span) {
	q.all.sub(s)
	q.sent.sub(s)
	q.head.before.add(s)
	if c := q.head.Chunk; q.head.before.Records == c.records {
		q.head = Run{Chunk: c.next}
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
	if c := q.mark.Chunk; q.mark.before.Records == c.records {
		q.mark = Run{Chunk: c.next}
	}
	return q.mark
}

// MarkSent moves the mark past records at the start of Unsent.
func (q *Queue) MarkSent(s Span) {
	q.mark.before.add(s)
	q.sent.add(s)
}

// Rewind moves the mark back to the front.
func (q *Queue) Rewind() { q.mark, q.sent = q.head, Span{} }
