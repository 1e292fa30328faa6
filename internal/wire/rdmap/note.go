package rdmap

const (
	// NoteLen is the size of a note without its body.
	NoteLen = 8

	// MaxHello is the most that the body of a Hello holds.
	MaxHello = 256
)

// A NoteKind says what a [Note] means.
type NoteKind uint8

// The kinds of note, and the fields that each uses.
const (
	Hello NoteKind = iota + 1 // Body
	Ack                       // every request before Seq has been carried out
	AckRequest
	Nak // Seq, Fault, RNRTimer
	Ready
	Disconnect      // Fault
	Resync          // the next request is number Seq, and any unfinished one is abandoned
	AbandonResponse // the unfinished Read Response will not be continued
)

// A Note is a control message between Weft peers.
type Note struct {
	Kind            NoteKind
	Fault, RNRTimer uint8
	Seq             uint32
	Body            []byte
}

// ParseNote decodes a whole message. Its body aliases b.
func ParseNote(b []byte) (Note, error) {
	if len(b) < NoteLen || len(b) > NoteLen+MaxHello || len(b) > NoteLen && NoteKind(b[0]) != Hello {
		return Note{}, ErrLength
	}
	return Note{Kind: NoteKind(b[0]), Fault: b[1], RNRTimer: b[2], Seq: be.Uint32(b[4:]), Body: b[NoteLen:]}, nil
}

// Append adds the message to b.
func (m Note) Append(b []byte) []byte {
	return append(be.AppendUint32(append(b, byte(m.Kind), m.Fault, m.RNRTimer, 0), m.Seq), m.Body...)
}
