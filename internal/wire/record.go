package wire

// A Kind says what a record is.
type Kind uint8

// The operations, which travel in the request lane.
const (
	Message Kind = 1 + iota // the payload is the message
	Write                   // the payload is the first part of the bytes
	Read
	Atomic  // the payload is the operands
	Fetch   // the same; AtomicRead has none
	Compare // the payload is the operands, then the values to compare with
)

// The other records of the request lane.
const (
	Announce Kind = 7 + iota // a message whose body waits for a Grant
	More                     // the payload continues the Write before it
	Abort                    // the sender gives up the operation at ID
)

// The records of the control lane.
const (
	Reply   Kind = 10 + iota // ends the operation at ID; the payload is its result
	Grant                    // asks for the first Len bytes of the Announce, or unordered Write, at ID
	Credit                   // raises the credit limit to Len
	Blocked                  // the sender is waiting for credit
	Vouch                    // the session that ID stands for is the sender's too; see VouchID
)

var kindNames = [...]string{
	"", "message", "write", "read", "atomic", "fetch", "compare",
	"announce", "more", "abort", "reply", "grant", "credit", "blocked", "vouch",
}

func (k Kind) String() string { return Name(kindNames[:], k) }

// Lane returns the lane that carries records of this kind.
func (k Kind) Lane() Stream {
	if k >= Reply {
		return Control
	}
	return Requests
}

// Flags share a byte with the Kind.
type Flags uint8

// The flags.
const (
	Tagged  Flags = 0x10 // Message, Announce
	HasData Flags = 0x20 // Message, Announce, Write
	Confirm Flags = 0x40 // Message: reply once a receive has it
	Tight   Flags = 0x80 // Credit: no more will come until messages are received

	// Unordered marks an operation that may pass others. It
	// shares its bit with Tight, which is in the other lane.
	Unordered Flags = 0x80
)

var allowedFlags = [16]Flags{
	Message:  Unordered | Tagged | HasData | Confirm,
	Announce: Unordered | Tagged | HasData,
	Write:    Unordered | HasData,
	Read:     Unordered,
	Atomic:   Unordered,
	Fetch:    Unordered,
	Compare:  Unordered,
	Credit:   Tight,
}

// A Status is the outcome of an operation at its target.
type Status uint8

// The outcomes.
const (
	OK Status = iota
	BadKey
	BadRange
	BadRights
	Misaligned
	Unsupported
	TooLarge
	Aborted
	Truncated
	Skipped
)

var statusNames = [...]string{
	"ok", "no open region has that key", "the range is outside the region",
	"the region does not grant that right", "the address is not aligned for that type",
	"the peer does not support that atomic operation", "larger than the peer's MaxMessage", "aborted",
	"the peer's receive was too short for the message", "skipped behind a write or atomic that failed",
}

func (s Status) String() string { return Name(statusNames[:], s) }

const (
	MaxSpans = 8
	// MaxEager bounds the payload of a Message, and MaxPushed that of one with Confirm.
	MaxEager  = 64 << 10
	MaxPushed = 1 << 20
	// MaxSmall bounds an atomic's operands, and the reads that a Reply answers.
	// Longer reads are answered by a ReadBody.
	MaxSmall = 4096
	// MaxRecordHeader bounds a record's size without its payload.
	MaxRecordHeader = 1 + 8 + 2 + 1 + MaxSpans*(8+2*maxIntLen) + maxIntLen
)

// A Span is a range of a peer's registered memory.
type Span struct{ Key, Offset, Len uint64 }

// An Op describes an operation, without its bytes.
type Op struct {
	Kind     Kind
	Flags    Flags
	Datatype uint8  // atomics: numbered as in libfabric
	AtomicOp uint8  // likewise
	Len      uint64 // of the message, or the sum of the spans
	Tag      uint64
	Data     uint64
	Spans    []Span
}

// IsUnordered reports whether op is an operation with the flag Unordered.
func (op *Op) IsUnordered() bool { return op.Flags&Unordered != 0 && op.Kind != Credit }

// IsFence reports whether op is an ordered write or atomic. The ordered operations
// behind one take effect only if it does.
func (op *Op) IsFence() bool {
	return (op.Kind == Write || op.Kind >= Atomic && op.Kind <= Compare) && !op.IsUnordered()
}

// A Record is the header of one item in a lane. Its offset in the lane is the
// ID by which other records name it.
type Record struct {
	Op
	ID      uint64
	Status  Status
	Payload uint64 // bytes that follow the header
}

// Append appends the header of a record: one of op's kind, with the other
// fields of Record as given. A field that the kind lacks is ignored.
func (op *Op) Append(b []byte, id uint64, status Status, payload uint64) []byte {
	b = append(b, byte(op.Kind)|byte(op.Flags))
	if op.Flags&Tagged != 0 {
		b = le.AppendUint64(b, op.Tag)
	}
	if op.Flags&HasData != 0 {
		b = le.AppendUint64(b, op.Data)
	}
	switch op.Kind {
	case Message, Announce, Credit:
		return appendInt(b, op.Len)
	case Write:
		return appendInt(op.appendSpans(b), payload)
	case Read:
		return op.appendSpans(b)
	case Atomic, Fetch, Compare:
		return appendInt(op.appendSpans(append(b, op.Datatype, op.AtomicOp)), payload)
	case More:
		return appendInt(b, payload)
	case Abort, Vouch:
		return appendInt(b, id)
	case Reply:
		return appendInt(append(appendInt(b, id), byte(status)), payload)
	case Grant:
		return appendInt(appendInt(b, id), op.Len)
	}
	return b
}

func (op *Op) appendSpans(b []byte) []byte {
	b = append(b, byte(len(op.Spans)))
	for _, s := range op.Spans {
		b = appendInt(le.AppendUint64(le.AppendUint64(b, s.Key), s.Offset), s.Len)
	}
	return b
}

// Parse reads the header at the start of b and returns its size.
func (rec *Record) Parse(b []byte) (int, error) {
	r := Reader{Data: b}
	t := r.U8()
	rec.Kind, rec.Flags = Kind(t&0x0f), Flags(t&0xf0)
	rec.Len, rec.Tag, rec.Data, rec.Payload = 0, 0, 0, 0
	rec.ID, rec.Status, rec.Datatype, rec.AtomicOp = 0, OK, 0, 0
	rec.Spans = rec.Spans[:0]
	if rec.Flags&Tagged != 0 {
		rec.Tag = r.U64()
	}
	if rec.Flags&HasData != 0 {
		rec.Data = r.U64()
	}
	limit := uint64(MaxInt)
	switch rec.Kind {
	case Message:
		rec.Len = r.Int()
		rec.Payload, limit = rec.Len, MaxEager
		if rec.Flags&Confirm != 0 {
			limit = MaxPushed
		}
	case Announce, Credit:
		rec.Len = r.Int()
	case Write:
		rec.parseSpans(&r)
		rec.Payload, limit = r.Int(), rec.Len
	case Read:
		rec.parseSpans(&r)
	case Atomic, Fetch, Compare:
		rec.Datatype, rec.AtomicOp = r.U8(), r.U8()
		rec.parseSpans(&r)
		if rec.Len > MaxSmall {
			r.fail(ErrMalformed)
		}
		rec.Payload, limit = r.Int(), 2*rec.Len
	case More:
		rec.Payload = r.Int()
	case Abort, Vouch:
		rec.ID = r.Int()
	case Reply:
		rec.ID, rec.Status = r.Int(), Status(r.U8())
		rec.Payload, limit = r.Int(), MaxSmall
	case Grant:
		rec.ID, rec.Len = r.Int(), r.Int()
	case Blocked:
	default:
		r.fail(ErrMalformed)
	}
	if rec.Payload > limit || rec.Flags&^allowedFlags[rec.Kind] != 0 {
		r.fail(ErrMalformed)
	}
	return r.at, r.Err
}

func (rec *Record) parseSpans(r *Reader) {
	n := r.U8()
	if n == 0 || n > MaxSpans {
		r.fail(ErrMalformed)
	}
	for ; n > 0 && r.Err == nil; n-- {
		s := Span{r.U64(), r.U64(), r.Int()}
		rec.Spans = append(rec.Spans, s)
		rec.Len += s.Len
		if rec.Len > MaxInt {
			r.fail(ErrMalformed)
		}
	}
}

// These are shortcuts for the Message records of small messages, whose length
// takes one byte or two.

// MessageSize measures one at the start of b, which the caller has written itself.
func MessageSize(b []byte) (header, payload int) {
	at := 1
	if Flags(b[0])&Tagged != 0 {
		at += 8
	}
	if Flags(b[0])&HasData != 0 {
		at += 8
	}
	if b[at] < 0x80 {
		return at + 1, int(b[at])
	}
	return at + 2, int(b[at]&0x7f) | int(b[at+1])<<7
}

// MessageRun counts the whole ones at the start of b whose headers differ in
// nothing but the tag, and have no other field. If there are none, Record.Parse
// can tell what b has.
func MessageRun(b []byte) (header, payload, n int) {
	if len(b) == 0 || b[0]&^byte(Tagged) != byte(Message) {
		return 0, 0, 0
	}
	lengthAt := 1
	if Flags(b[0])&Tagged != 0 {
		lengthAt += 8
	}
	if len(b) < lengthAt+2 || b[lengthAt]&b[lengthAt+1] >= 0x80 {
		return 0, 0, 0
	}
	header, payload = MessageSize(b)
	for m := b; len(m) >= header+payload; m = m[header+payload:] {
		if m[0] != b[0] || m[lengthAt] != b[lengthAt] || m[header-1] != b[header-1] {
			break
		}
		n++
	}
	return header, payload, n
}

// MessageTag returns the tag of the one at the start of b, if it has a tag.
func MessageTag(b []byte) (tag uint64, tagged bool) {
	if Flags(b[0])&Tagged == 0 {
		return 0, false
	}
	return le.Uint64(b[1:]), true
}

// SetMessageTag changes the tag of the tagged one at the start of b.
func SetMessageTag(b []byte, tag uint64) { le.PutUint64(b[1:], tag) }
