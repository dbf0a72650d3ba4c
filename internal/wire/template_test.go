package wire

import (
	"bytes"
	"testing"
)

// plainPacket encodes the template's current packet in the ordinary way.
func plainPacket(s *HeaderTemplate, stream Stream, id uint64, data []byte) []byte {
	frames := append(AppendChunk(nil, stream, false, id, s.Offset), data...)
	FinishChunk(frames, stream, len(data), len(data))
	h := s.Header
	return h.Append(nil, frames)
}

// FuzzHeaderTemplate checks that a template writes what the ordinary encoder does, and
// that it recognizes no packet that differs outside its data.
func FuzzHeaderTemplate(f *testing.F) {
	for _, offset := range []uint64{0, 127, 1<<14 - 1500, 1<<21 - 1, 1 << 21, 1<<49 - 100, MaxInt - 2000} {
		f.Add(uint8(MessageBody), uint64(300), offset, uint16(1472), uint8(0x80))
		f.Add(uint8(Requests), uint64(0), offset, uint16(1200), uint8(resendBit))
		f.Add(uint8(ReadBody), uint64(MaxInt), offset, uint16(0), uint8(1))
	}
	f.Fuzz(func(t *testing.T, kind uint8, id, offset uint64, size uint16, damage uint8) {
		var s HeaderTemplate
		stream := Stream(kind & 3)
		id &= MaxInt
		s.Start(&Header{Path: 3, To: 1, From: 2, Len: max(int(size), MinRunPacket), Session: 77, Number: 255}, stream, id, offset&MaxInt)
		data := bytes.Repeat([]byte{0xd7}, s.DataLen)
		count := s.Fit(uint64(4*s.DataLen - 1))
		if count < 1 || count > 3 {
			t.Fatalf("%d packets fit, want 1 to 3", count)
		}
		for range count {
			packet := bytes.Repeat([]byte{0xff}, s.Header.Len)
			copy(s.Stamp(packet), data)
			if want := plainPacket(&s, stream, id, data); !bytes.Equal(packet, want) {
				t.Fatalf("stamped %x, want %x", packet, want)
			}
			if !s.MatchHeader(packet) || !bytes.Equal(s.MatchFrames(packet[HeaderLen:]), data) || s.MatchHeader(packet[:len(packet)-1]) {
				t.Fatalf("it does not know %x, or takes a part for the whole", packet)
			}
			for i := range len(packet) - len(data) {
				damaged := bytes.Clone(packet)
				damaged[i] ^= max(damage, 1)
				if s.MatchHeader(damaged) && s.MatchFrames(damaged[HeaderLen:]) != nil {
					t.Fatalf("it took %x, which is damaged at %d", damaged, i)
				}
			}
			s.Advance()
		}
	})
}
