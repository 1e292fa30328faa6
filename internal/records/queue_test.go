package records

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func measure(model [][]byte) (s Span) {
	for _, record := range model {
		s.add(Span{1, len(record)})
	}
	return s
}

func TestQueueMatchesASliceOfRecords(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q Queue
		var model [][]byte
		sent, serial := 0, byte(0)
		newRecord := func(t *rapid.T) []byte {
			serial++
			model = append(model, bytes.Repeat([]byte{serial}, rapid.IntRange(1, MaxSize).Draw(t, "size")))
			return model[len(model)-1]
		}
		// part checks a run against the model, and picks some records from its start.
		part := func(t *rapid.T, run Run, from int) Span {
			if run.Span().Records == 0 || !bytes.Equal(run.Data(), slices.Concat(model[from:from+run.Span().Records]...)) {
				t.Fatalf("the run of %d records from %d is wrong", run.Span().Records, from)
			}
			return measure(model[from:][:rapid.IntRange(1, run.Span().Records).Draw(t, "records")])
		}
		t.Repeat(map[string]func(*rapid.T){
			"append": func(t *rapid.T) {
				record := newRecord(t)
				copy(q.Append(len(record)), record)
			},
			"adopt": func(t *rapid.T) {
				record := newRecord(t)
				c := NewChunk(len(record))
				copy(c.Bytes(), record)
				q.Adopt(c)
			},
			"send": func(t *rapid.T) {
				if q.HasUnsent() {
					s := part(t, q.Unsent(), sent)
					q.MarkSent(s)
					sent += s.Records
				}
			},
			"drop": func(t *rapid.T) {
				if len(model) > 0 {
					s := part(t, q.Front(), 0)
					q.Drop(s)
					model, sent = model[s.Records:], max(sent-s.Records, 0)
				}
			},
			"rewind": func(*rapid.T) { q.Rewind(); sent = 0 },
			"": func(t *rapid.T) {
				if q.Len() != measure(model) || q.Sent() != measure(model[:sent]) {
					t.Fatalf("holds %v with %v sent, want %v and %v", q.Len(), q.Sent(), measure(model), measure(model[:sent]))
				}
			},
		})
		if q.Clear(); q != (Queue{}) {
			t.Fatalf("a cleared queue is %+v", q)
		}
	})
}

func TestAHeldChunkIsNotReused(t *testing.T) {
	var q Queue
	copy(q.Append(4), "kept")
	run := q.Front()
	defer run.Chunk.Hold().Release()
	q.Clear()
	if copy(q.Append(4), "next"); string(run.Data()) != "kept" {
		t.Fatalf("the held record became %q", run.Data())
	}
}

func TestAPoolKeepsOnlyWhatIsInUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p pool
		for range 10 {
			p.put(&Chunk{buf: make([]byte, 64<<10)})
		}
		for range 30 {
			p.put(p.get())
			time.Sleep(trimEvery / 10)
		}
		if c := p.get(); c == nil || p.get() != nil {
			t.Fatal("want the one busy chunk kept, and the rest gone")
		} else {
			p.put(c)
		}
		time.Sleep(3 * trimEvery)
		if p.get() != nil || p.trimming {
			t.Fatal("an idle pool keeps a chunk or its timer")
		}
	})
}
