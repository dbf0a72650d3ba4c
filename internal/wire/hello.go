package wire

import (
	"hash/crc32"
	"net/netip"
	"time"
)

const (
	CookieLen = 24
	// MinHelloLen is what a Hello is padded to: more than any answer that an
	// unproved address can draw.
	MinHelloLen = 128
)

// A Hello is the body of a Hello packet.
type Hello struct {
	Cookie  [CookieLen]byte // from a Retry; zero at first
	Message []byte          // the Params, inside a Noise message if sealed
	Claim   Claim
}

// A Claim ends a Hello that comes from a spare port. It asks that the initiator be
// known by another port of the same address.
type Claim struct {
	Port   uint16 // zero: there is no claim
	Draw   uint8  // if not zero, the cookie should come from a spare port of the responder
	Cookie [CookieLen]byte
}

const claimLen = 2 + 1 + CookieLen

// A RetryKind is the number in the header of a Retry.
type RetryKind uint64

// The kinds.
const (
	RetryForSource     RetryKind = 1 + iota // with the cookie for the Hello's source; version 1 also had 0 for this
	RetryForClaim                           // sent to the port claimed, with the cookie for that
	RetryClaimUnproved                      // tells the Hello's source that the other has been sent
)

// Append appends the body, with its padding.
func (h *Hello) Append(b []byte) []byte {
	start := len(b)
	b = append(b, h.Cookie[:]...)
	b = le.AppendUint16(b, uint16(len(h.Message)))
	b = append(b, h.Message...)
	if c := &h.Claim; c.Port != 0 {
		b = append(append(le.AppendUint16(b, c.Port), c.Draw), c.Cookie[:]...)
	}
	return append(b, make([]byte, max(0, MinHelloLen-HeaderLen-(len(b)-start)))...)
}

// Parse reads the body of a Hello packet.
func (h *Hello) Parse(body []byte) error {
	r := Reader{Data: body}
	copy(h.Cookie[:], r.Bytes(CookieLen))
	h.Message = r.Bytes(r.U16())
	h.Claim = Claim{}
	if b := r.Rest(); len(b) >= claimLen && le.Uint16(b) != 0 { // Padding reads as no claim.
		h.Claim = Claim{Port: le.Uint16(b), Draw: b[2], Cookie: [CookieLen]byte(b[3:])}
	}
	if len(body) < MinHelloLen-HeaderLen {
		r.fail(ErrShort)
	}
	return r.Err
}

// FeatureECN is the one bit of Params.Features. Its sender counts congestion marks in its acks.
const FeatureECN = 1 << 4

// In version 1, these bits said which of the later fields were present.
const (
	version1HasPorts    = 1 << 1
	version1HasEndpoint = 1 << 3
)

// Params are what each side tells the other in Hello and Welcome.
type Params struct {
	Features uint64        // unknown bits are ignored
	Lease    time.Duration // how long the sender remembers a silent session
	Credit   uint64        // the first credit limit
	Window   uint64        // as in an Ack
	MaxMTU   uint64        // the largest packet that the sender can receive
	// Query, in a Hello, asks only whether the responder still has the session
	// with this id. The Welcome repeats it if so, and has zero if not.
	Query uint64
	Rails []netip.AddrPort // of a sender that has several
	// Endpoint is the same in every handshake of one run of one endpoint.
	Endpoint uint64
	Paths    uint8  // how many stripes the sender would like; zero: it does not mind
	Port     uint16 // the sender's own, before any NAT
	Service  Service
	// Private, in a Hello, asks for a session that stands beside any others
	// between the two addresses, and ends when its streams have.
	Private bool
	// Parent, with Private, is the responder's id of a session whose streams this one is to share.
	Parent  uint64
	Engines uint8 // over how many shards the sender can spread sessions
}

// Append appends the encoding of p.
func (p *Params) Append(b []byte) []byte {
	for _, v := range [...]uint64{p.Features, uint64(p.Lease.Milliseconds()), p.Credit, p.Window, p.MaxMTU} {
		b = appendInt(b, v)
	}
	b = le.AppendUint64(b, p.Query)
	b = append(b, byte(len(p.Rails)))
	for _, a := range p.Rails {
		ip := a.Addr().As16()
		b = le.AppendUint16(append(b, ip[:]...), a.Port())
	}
	b = le.AppendUint64(b, p.Endpoint)
	b = le.AppendUint16(append(b, p.Paths), p.Port)
	return le.AppendUint64(append(b, byte(p.Service), bit(p.Private, 1), p.Engines), p.Parent)
}

// maxLeaseMillis keeps a lease within a Duration.
const maxLeaseMillis = 1 << 40

// Parse reads p from b. Bytes after the known fields are for later versions.
func (p *Params) Parse(b []byte) error { return p.ParseVersion(Version, b) }

// ParseVersion is Parse for a packet of any known version, as in a capture.
func (p *Params) ParseVersion(version uint8, b []byte) error {
	r := Reader{Data: b}
	*p = Params{Features: r.Int()}
	p.Lease = time.Duration(min(r.Int(), maxLeaseMillis)) * time.Millisecond
	p.Credit, p.Window, p.MaxMTU = r.Int(), r.Int(), r.Int()
	p.Query = r.U64()
	n := r.U8()
	if n > MaxPaths || p.MaxMTU < BaseMTU {
		r.fail(ErrMalformed)
	}
	for ; n > 0 && r.Err == nil; n-- {
		ip, _ := netip.AddrFromSlice(r.Bytes(16))
		p.Rails = append(p.Rails, netip.AddrPortFrom(ip.Unmap(), uint16(r.U16())))
	}
	if version > 1 || p.Features&version1HasEndpoint != 0 {
		p.Endpoint = r.U64()
	}
	if version > 1 || p.Features&version1HasPorts != 0 {
		p.Paths, p.Port = r.U8(), uint16(r.U16())
	}
	if version > 1 {
		p.Service, p.Private = Service(r.U8()), r.U8()&1 != 0
		p.Engines, p.Parent = r.U8(), r.U64()
	}
	return r.Err
}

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
	body := []byte{bit(f.Again, 1)}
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
	r := Reader{Data: body[:end]}
	f.Again = r.U8()&1 != 0
	f.Ack, f.Offset = r.Int(), r.Int()
	f.Data = r.Rest()
	return r.Err
}

func checksum(h *Header, body []byte) uint32 {
	var header [HeaderLen]byte
	h.Put(header[:])
	return crc32.Update(crc32.ChecksumIEEE(header[:]), crc32.IEEETable, body)
}
