package wire

import "time"

// The first byte of each frame.
const (
	framePadding   = 0x00 // so is the rest of the packet
	framePing      = 0x01
	frameAck       = 0x02
	frameChallenge = 0x03
	frameResponse  = 0x04
	frameGoodbye   = 0x05
	frameDefer     = 0x06
	frameDetour    = 0x07
	frameUnseen    = 0x08
	frameChunk     = 0x10 // plus a Stream, plus resendBit
	resendBit      = 0x04
)

// Has says which frames a packet has. Each but those of streams may appear once.
type Has uint16

// The frames.
const (
	HasPing Has = 1 << iota
	HasAck
	HasChallenge
	HasResponse
	HasGoodbye
	HasRequests
	HasControl
	HasBody
	HasDefer
	HasDetour
	HasUnseen
	HasStreams // Segments or Statuses
)

// WantsAck reports whether a packet with these frames must be acknowledged.
func (h Has) WantsAck() bool { return h&^(HasAck|HasChallenge|HasResponse|HasDetour) != 0 }

// Chunks reports whether a packet with these frames has bytes of any stream.
func (h Has) Chunks() bool { return h&(HasRequests|HasControl|HasBody|HasStreams) != 0 }

// Frames is the decoded body of a Data packet. Only the fields that Has names
// are meaningful.
type Frames struct {
	Has                     Has
	Ack                     Ack
	Challenge, Response     uint64
	Goodbye                 uint64 // how much of the request lane the sender has taken
	Requests, Control, Body Chunk
	Defer                   Defer
	Detour                  Detour
	Unseen                  uint64
	Segments                []Segment
	Statuses                []StreamStatus
}

// Parse decodes the plaintext body of a Data packet.
func (f *Frames) Parse(body []byte) error {
	f.Has, f.Segments, f.Statuses = 0, f.Segments[:0], f.Statuses[:0]
	r := Reader{Data: body}
	for r.at < len(body) {
		var has Has
		switch t := r.U8(); {
		case t&^(resendBit|3) == frameChunk:
			c := &f.Body
			has = HasBody
			switch Stream(t & 3) {
			case Requests:
				has, c = HasRequests, &f.Requests
			case Control:
				has, c = HasControl, &f.Control
			}
			c.parse(&r, t)
		case t&^(finBit|resendBit) == frameSegment:
			f.Has, f.Segments = f.Has|HasStreams, append(f.Segments, Segment{})
			f.Segments[len(f.Segments)-1].parse(&r, t)
		case t&^(closedBit|blockedBit|labelBit) == frameStatus:
			f.Has, f.Statuses = f.Has|HasStreams, append(f.Statuses, StreamStatus{})
			f.Statuses[len(f.Statuses)-1].parse(&r, t)
		case t == frameAck:
			has = HasAck
			f.Ack.parse(&r)
		case t == framePadding:
			return nil
		case t == framePing:
			has = HasPing
		case t == frameChallenge:
			has, f.Challenge = HasChallenge, r.U64()
		case t == frameResponse:
			has, f.Response = HasResponse, r.U64()
		case t == frameGoodbye:
			has, f.Goodbye = HasGoodbye, r.Int()
		case t == frameUnseen:
			has, f.Unseen = HasUnseen, r.Int()
		case t == frameDefer:
			has, f.Defer = HasDefer, Defer{int(r.U8()), min(time.Duration(r.U16())*time.Microsecond, MaxDeferWait)}
		case t == frameDetour:
			bits := r.U8()
			has, f.Detour = HasDetour, Detour{DetourKind(bits >> detourKindShift), bits % MaxPaths}
			if f.Detour.Kind > DetourClosed {
				return ErrMalformed
			}
		default:
			return ErrMalformed
		}
		if f.Has&has != 0 {
			return ErrMalformed
		}
		f.Has |= has
	}
	return r.Err
}

// AppendPing appends a frame that only asks for an ack.
func AppendPing(b []byte) []byte { return append(b, framePing) }

// AppendChallenge appends a frame that asks an address to prove itself.
func AppendChallenge(b []byte, v uint64) []byte { return le.AppendUint64(append(b, frameChallenge), v) }

// AppendResponse appends the answer to a challenge.
func AppendResponse(b []byte, v uint64) []byte { return le.AppendUint64(append(b, frameResponse), v) }

// AppendGoodbye appends the frame that ends a session.
func AppendGoodbye(b []byte, taken uint64) []byte { return appendInt(append(b, frameGoodbye), taken) }

// A Defer says that its sender can do without an ack until so many packets have
// arrived, from this one on, or for so long. Only captures of version 1 have it.
type Defer struct {
	Packets int // up to 255
	Wait    time.Duration
}

// MaxDeferWait is the longest wait. A frame that has more counts as having this.
const MaxDeferWait = 25 * time.Millisecond

// Append appends the frame.
func (d Defer) Append(b []byte) []byte {
	return le.AppendUint16(append(b, frameDefer, byte(d.Packets)), uint16(d.Wait.Microseconds()))
}

// Pad extends b with padding to n bytes, within its capacity.
func Pad(b []byte, n int) []byte {
	clear(b[len(b):n])
	return b[:n]
}

// A Stream is a run of bytes that chunks deliver reliably.
type Stream uint8

// The two lanes carry records in order. Bodies carry bare bytes in any order.
const (
	Requests    Stream = iota // operations
	Control                   // what answers them, and credit
	MessageBody               // its ID is the offset of the Grant in the receiver's control lane
	ReadBody                  // its ID is the offset of the Read in the receiver's request lane

	// StreamBytes stands for a Segment where one is built as a body's chunk is.
	StreamBytes Stream = 8
)

var streamNames = [...]string{"requests", "control", "message-body", "read-body"}

func (s Stream) String() string { return Name(streamNames[:], s) }

// A Chunk is a frame with some bytes of a stream. A lane's chunk never splits
// a record's header.
type Chunk struct {
	Stream Stream
	Resend bool
	ID     uint64 // bodies only
	Offset uint64
	Skip   int    // lanes only: the bytes before the first record that starts here, or Len
	Len    int    // at least 1
	Data   []byte // shorter than Len only with ErrShort
}

// MaxChunkHeader bounds a chunk's size without its data.
const MaxChunkHeader = 1 + 2*maxIntLen + 2

// AppendChunk appends the start of a chunk. The caller appends the data and
// calls FinishChunk.
func AppendChunk(b []byte, s Stream, resend bool, id, offset uint64) []byte {
	b = appendInt(append(b, frameChunk|byte(s)|bit(resend, resendBit)), offset)
	if s >= MessageBody {
		return append(appendInt(b, id), 0, 0)
	}
	return append(b, 0, 0, 0, 0)
}

// FinishChunk completes the chunk whose n bytes of data end b.
func FinishChunk(b []byte, s Stream, skip, n int) { putChunkLengths(b[:len(b)-n], s, skip, n) }

// putChunkLengths completes the start of a chunk, which ends b.
func putChunkLengths(b []byte, s Stream, skip, n int) {
	le.PutUint16(b[len(b)-2:], uint16(n))
	if s < MessageBody {
		le.PutUint16(b[len(b)-4:], uint16(skip))
	}
}

func (c *Chunk) parse(r *Reader, t byte) {
	c.Stream, c.Resend = Stream(t&3), t&resendBit != 0
	c.Offset = r.Int()
	if c.Stream >= MessageBody {
		c.ID, c.Skip = r.Int(), 0
	} else {
		c.ID, c.Skip = 0, r.U16()
	}
	c.Len = r.U16()
	if c.Len == 0 || c.Skip > c.Len {
		r.fail(ErrMalformed)
	}
	c.Data = r.Bytes(c.Len)
}

// A Range is the half-open interval [Lo, Hi).
type Range struct{ Lo, Hi uint64 }

// An Ack reports packets received on the path that it travels.
type Ack struct {
	Ranges []Range       // packet numbers, highest first, with gaps between
	Hold   time.Duration // since the highest reached the sender's host
	Window uint64        // bytes that the sender's link can buffer for this peer
	Marked uint64        // packets that have arrived with ECN's CE mark, in all
}

// MaxAckRanges is the most that one frame holds.
const MaxAckRanges = 255

// WindowUnit is the step of an Ack's window, which is rounded down to it.
const WindowUnit = 1024

const maxHoldMicros = 1 << 32

// Append appends the frame. It leaves out the lowest ranges, but never the
// first, where the frame would pass limit bytes.
func (a *Ack) Append(b []byte, limit int) []byte {
	limit += len(b)
	first := a.Ranges[0]
	b = appendInt(append(b, frameAck), first.Hi-1)
	b = appendInt(b, uint64(max(a.Hold.Microseconds(), 0)))
	b = appendInt(b, a.Window/WindowUnit)
	b = appendInt(b, a.Marked)
	b = append(b, 1)
	count := len(b) - 1
	b = appendInt(b, first.Hi-first.Lo-1)
	for i := 1; i < min(len(a.Ranges), MaxAckRanges) && len(b)+2*maxIntLen <= limit; i++ {
		r := a.Ranges[i]
		b = appendInt(appendInt(b, a.Ranges[i-1].Lo-r.Hi-1), r.Hi-r.Lo-1)
		b[count]++
	}
	return b
}

func (a *Ack) parse(r *Reader) {
	hi := r.Int() + 1
	a.Hold = time.Duration(min(r.Int(), maxHoldMicros)) * time.Microsecond
	a.Window = min(r.Int(), MaxInt/WindowUnit) * WindowUnit
	a.Marked = r.Int()
	a.Ranges = a.Ranges[:0]
	count := r.U8()
	if count == 0 {
		r.fail(ErrMalformed)
	}
	for i := range count {
		var gap uint64
		if i > 0 {
			gap = r.Int() + 1
		}
		n := r.Int() + 1
		if gap+n > hi {
			r.fail(ErrMalformed)
		}
		if r.Err != nil {
			return
		}
		hi -= gap
		a.Ranges = append(a.Ranges, Range{hi - n, hi})
		hi -= n
	}
}

// A Detour is a frame about the route of a path.
type Detour struct {
	Kind DetourKind
	Path uint8
}

// A DetourKind is what a Detour says.
type DetourKind uint8

// The kinds. A packet with Check or Move may come from any port of the responder.
const (
	DetourSpare  DetourKind = iota // the initiator's Response comes from a spare port, which is not its name
	DetourCheck                    // the responder gets no acks on the path
	DetourMove                     // the responder finds the path congested
	DetourWant                     // the responder has use for the paths up to this one
	DetourClosed                   // the initiator has closed the path
)

var detourNames = [...]string{"spare", "check", "move", "want", "closed"}

func (k DetourKind) String() string { return Name(detourNames[:], k) }

const detourKindShift = 3

// Append appends the frame.
func (d Detour) Append(b []byte) []byte {
	return append(b, frameDetour, byte(d.Kind)<<detourKindShift|d.Path)
}
