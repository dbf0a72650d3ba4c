package wire

import "encoding/binary"

// A HeaderTemplate writes or recognizes the packets of a run, one after another. They
// are Data packets of one size with consecutive numbers. Each is filled by one
// chunk of new bytes, in which no record starts, and which follows on from the
// chunk before. So they differ only in number, offset and data, and the rest
// is encoded once. They are ordinary packets to a peer that knows no runs.
type HeaderTemplate struct {
	// These describe the current packet. They must not be changed.
	Header  Header
	Offset  uint64
	DataLen int

	head      [numberOffset]byte // the header without its number
	frameType byte
	tail      [maxIntLen + 2]byte // the chunk's fields after its offset
	tailAt    int                 // in the frames
	dataAt    int
}

const (
	numberOffset = 16
	// MinRunPacket is the least size of a packet in a run.
	MinRunPacket = HeaderLen + MaxChunkHeader + 1 + TagLen
)

// Start makes the current packet the one with header h, whose chunk starts at
// an offset of the given stream. Its size is at least MinRunPacket.
func (s *HeaderTemplate) Start(h *Header, stream Stream, id, offset uint64) {
	var lead [HeaderLen + MaxChunkHeader]byte
	h.Put(lead[:])
	chunk := AppendChunk(lead[HeaderLen:HeaderLen], stream, false, id, offset)
	s.Header, s.Offset, s.head, s.frameType = *h, offset, [numberOffset]byte(lead[:]), chunk[0]
	s.tailAt, s.dataAt = 1+intLen(offset), len(chunk)
	s.DataLen = h.Len - HeaderLen - s.dataAt
	if h.Sealed {
		s.DataLen -= TagLen
	}
	putChunkLengths(chunk, stream, s.DataLen, s.DataLen)
	copy(s.tail[:], chunk[s.tailAt:])
}

// Fit returns how many packets the run can have from the current one on, if the
// stream has so many bytes left. A run ends where an offset needs another byte.
func (s *HeaderTemplate) Fit(bytes uint64) uint64 {
	longerFrom, each := uint64(1)<<(7*(s.tailAt-1)), uint64(s.DataLen)
	if s.Offset >= longerFrom || s.Header.Number > MaxInt {
		return 0
	}
	return min(bytes/each, (longerFrom-s.Offset+each-1)/each, MaxInt+1-s.Header.Number)
}

// Advance moves on to the next packet.
func (s *HeaderTemplate) Advance() {
	s.Header.Number++
	s.Offset += uint64(s.DataLen)
}

// Stamp writes all of the current packet but its data and tag, and returns the room for the data.
func (s *HeaderTemplate) Stamp(packet []byte) (data []byte) {
	*(*[numberOffset]byte)(packet) = s.head
	le.PutUint64(packet[numberOffset:], s.Header.lastWord())
	frames := packet[HeaderLen:]
	frames[0] = s.frameType
	binary.PutUvarint(frames[1:], s.Offset)
	*(*[len(s.tail)]byte)(frames[s.tailAt:]) = s.tail // What is too much lands where the data will go.
	return frames[s.dataAt:][:s.DataLen]
}

// MatchHeader reports whether a datagram has the current packet's size and header.
func (s *HeaderTemplate) MatchHeader(packet []byte) bool {
	return len(packet) == s.Header.Len && [numberOffset]byte(packet) == s.head &&
		le.Uint64(packet[numberOffset:]) == s.Header.lastWord()
}

// MatchFrames takes the plaintext body of a packet that MatchHeader has passed.
// It returns the data if that is the current packet's chunk, and otherwise nil.
func (s *HeaderTemplate) MatchFrames(frames []byte) (data []byte) {
	offset, n := binary.Uvarint(frames[1:s.tailAt])
	if frames[0] != s.frameType || offset != s.Offset || 1+n != s.tailAt ||
		string(frames[s.tailAt:s.dataAt]) != string(s.tail[:s.dataAt-s.tailAt]) {
		return nil
	}
	return frames[s.dataAt:]
}
