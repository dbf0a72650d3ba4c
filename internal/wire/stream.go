package wire

// The frames of streams, which carry the connections of package stream and the
// calls of package rpc. A packet may have any number of them.
const (
	frameSegment = frameChunk | byte(StreamBytes) // plus finBit and resendBit
	finBit       = 0x01

	frameStatus = 0x20 // plus closedBit, blockedBit and labelBit
	closedBit   = 0x01
	blockedBit  = 0x02
	labelBit    = 0x04
)

// A Service says what an endpoint uses streams for. A session carries them only
// if its two ends agree.
type Service uint8

// The services.
const (
	NoService Service = iota
	Connections
	Calls
)

var serviceNames = [...]string{"none", "stream", "rpc"}

func (s Service) String() string { return Name(serviceNames[:], s) }

// A StreamID names a stream in the frames of one sender: twice the stream's
// number, plus one if the receiver of the frame opened it.
type StreamID uint64

// Mirror returns the id under which the other side names the stream.
func (id StreamID) Mirror() StreamID { return id ^ 1 }

// OpenedBySender reports whether the side that names the stream so has opened it.
func (id StreamID) OpenedBySender() bool { return id&1 == 0 }

// Number counts the streams that one side has opened, from 0.
func (id StreamID) Number() uint64 { return uint64(id >> 1) }

// A Segment is a frame with some bytes of a stream.
type Segment struct {
	ID     StreamID
	Offset uint64
	Len    int    // zero only with Fin
	Data   []byte // shorter than Len only with ErrShort
	Fin    bool   // the stream ends after these bytes
	Resend bool
}

// AppendHeader appends the frame without its data, for which it leaves Len unset.
// The caller appends the data and calls Finish.
func (s *Segment) AppendHeader(b []byte) []byte {
	return AppendChunk(b, StreamBytes, s.Resend, uint64(s.ID), s.Offset)
}

// Finish completes a header that AppendHeader wrote, from Len and Fin.
func (s *Segment) Finish(header []byte) {
	le.PutUint16(header[len(header)-2:], uint16(s.Len))
	header[0] |= bit(s.Fin, finBit)
}

func (s *Segment) parse(r *Reader, t byte) {
	s.Fin, s.Resend = t&finBit != 0, t&resendBit != 0
	s.Offset = r.Int()
	s.ID = StreamID(r.Int())
	s.Len = r.U16()
	if s.Len == 0 && !s.Fin {
		r.fail(ErrMalformed)
	}
	s.Data = r.Bytes(s.Len)
}

// A CloseCode says why a stream was closed.
type CloseCode uint8

// The codes. With those from CloseRetired on, nothing has acted on the stream.
const (
	CloseClean      CloseCode = iota // the receiver reads to the end
	CloseReset                       // the sender gave up, or left bytes unread
	CloseRetired                     // the session takes no new streams, but another may
	CloseDraining                    // the endpoint takes none, but its address may lead to a new one
	CloseNoListener                  // nobody accepts them there
	CloseFull                        // too many are open
)

var closeNames = [...]string{"clean", "reset", "retired", "draining", "no-listener", "full"}

func (c CloseCode) String() string { return Name(closeNames[:], c) }

// A StreamStatus is a frame with all that one side has to say of a stream. Each
// repeats what still holds of the earlier ones, so a lost one needs only the latest.
type StreamStatus struct {
	ID StreamID
	// Limit is the offset up to which the sender takes bytes. With Closed, it is
	// how many it had received.
	Limit   uint64
	Blocked bool   // the sender has sent all that the receiver's limit allows
	Label   uint64 // the service's own; zero: none
	Closed  bool   // the sender takes no more bytes, and its own end at Size
	Code    CloseCode
	Size    uint64
}

// LabelPorts is how many ports the labels of connections stand for.
const LabelPorts = 1<<16 - 1024

// LabelPort returns the port that both programs see as the dialler's, in a connection with this label.
func LabelPort(label uint64) uint16 { return uint16(1<<16 - LabelPorts + (max(label, 1)-1)%LabelPorts) }

// MaxStreamStatus bounds the size of the frame.
const MaxStreamStatus = 2 + 4*maxIntLen

// Append appends the frame.
func (s *StreamStatus) Append(b []byte) []byte {
	b = append(b, frameStatus|bit(s.Closed, closedBit)|bit(s.Blocked, blockedBit)|bit(s.Label != 0, labelBit))
	b = appendInt(appendInt(b, uint64(s.ID)), s.Limit)
	if s.Label != 0 {
		b = appendInt(b, s.Label)
	}
	if s.Closed {
		b = appendInt(append(b, byte(s.Code)), s.Size)
	}
	return b
}

func (s *StreamStatus) parse(r *Reader, t byte) {
	s.Closed, s.Blocked = t&closedBit != 0, t&blockedBit != 0
	s.ID = StreamID(r.Int())
	s.Limit = r.Int()
	if t&labelBit != 0 {
		s.Label = r.Int()
	}
	if s.Closed {
		s.Code = CloseCode(r.U8())
		s.Size = r.Int()
	}
}

// AppendUnseen appends the frame that goes with a Goodbye, and says that its
// sender has none of the receiver's streams from this number on.
func AppendUnseen(b []byte, number uint64) []byte { return appendInt(append(b, frameUnseen), number) }

func bit(set bool, b byte) byte {
	if set {
		return b
	}
	return 0
}
