package wire

import "hash/crc32"

// A Fragment is the body of a TLS packet: some of the bytes that TLS has
// written in one direction, and an ack for the other.
type Fragment struct {
	Again  bool   // the sender has waited too long, and asks for what is unacked
	Ack    uint64 // how many bytes the sender has, up to the first gap
	Offset uint64 // of Data
	Data   []byte // may be empty
}

// MaxTLSBytes is the most that either side of a TLS handshake may send.
const MaxTLSBytes = 64 << 10

// Overhead returns the size of the fragment's packet without its Data.
func (f *Fragment) Overhead() int {
	return HeaderLen + 1 + intLen(f.Ack) + intLen(f.Offset) + crc32.Size
}

// AppendPacket appends a whole packet with header h. It ends in a checksum,
// because TLS cannot go on after a damaged byte as it can after a lost one.
func (f *Fragment) AppendPacket(b []byte, h Header) []byte {
	body := []byte{0}
	if f.Again {
		body[0] = 1
	}
	body = append(appendInt(appendInt(body, f.Ack), f.Offset), f.Data...)
	h.Type, h.Sealed, h.Len = TypeTLS, true, HeaderLen+len(body)+crc32.Size
	return h.Append(b, le.AppendUint32(body, checksum(&h, body)))
}

// Parse reads the body of the TLS packet with header h.
func (f *Fragment) Parse(h *Header, body []byte) error {
	end := len(body) - crc32.Size
	if end < 0 || HeaderLen+len(body) < h.Len {
		return ErrShort
	}
	if le.Uint32(body[end:]) != checksum(h, body[:end]) {
		return ErrMalformed
	}
	r := reader{b: body[:end]}
	f.Again = r.u8()&1 != 0
	f.Ack, f.Offset = r.int(), r.int()
	f.Data = r.rest()
	return r.err
}

func checksum(h *Header, body []byte) uint32 {
	var header [HeaderLen]byte
	h.Put(header[:])
	return crc32.Update(crc32.ChecksumIEEE(header[:]), crc32.IEEETable, body)
}
