package capture

import (
	"cmp"
	"errors"
	"io"
	"net/netip"
	"time"

	"github.com/google/gopacket"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/udpx"
)

// ErrCutShort is what a [Reader] wraps when its file ends in the middle of a
// record, as one does whose writer was killed. What came before is sound.
var ErrCutShort = pcap.ErrCutShort

// A Datagram is a UDP datagram in a capture. Where GSO or GRO was at work it
// may be a train of several, which [Datagram.Decode] takes apart.
type Datagram struct {
	Frame    int // its number in the file, from 1, as Wireshark shows it
	Time     time.Time
	Src, Dst netip.AddrPort
	Data     []byte // the payload, as far as it was captured
	Len      int    // the payload's length on the wire
	ECN      udpx.ECN
}

// Decode returns the payload as a layer for each rxd packet in it, [Native] or
// [Libfabric] whatever the ports, or else as a [gopacket.Payload]. The layers
// have their own copy of the bytes.
func (d *Datagram) Decode() gopacket.Packet {
	first := gopacket.LayerTypePayload
	switch w, _ := decode.Recognize(d.Data, d.Len); w {
	case decode.Native:
		first = LayerTypeNative
	case decode.Libfabric:
		first = LayerTypeLibfabric
	}
	p := gopacket.NewPacket(d.Data, first, gopacket.Default)
	m := p.Metadata()
	m.Timestamp, m.CaptureLength, m.Length = d.Time, len(d.Data), d.Len
	m.Truncated = m.Truncated || len(d.Data) < d.Len
	return p
}

// A Reader reads the UDP datagrams in a pcap or pcapng file, gzipped or not.
// It knows Ethernet with any VLAN tags, Linux cooked v1 and v2, raw IP, BSD
// loopback and NFLOG. It joins IP fragments, ignores checksums and skips other
// traffic. It does not look inside tunnels: a VXLAN packet is one datagram.
// Its memory does not grow with the file.
//
// A Reader is not safe for concurrent use.
type Reader struct{ r *pcap.Reader }

// NewReader reads the start of r, and fails if that is not a capture.
func NewReader(r io.Reader) (*Reader, error) {
	file, err := pcap.NewReader(pcap.File{Reader: r})
	if err != nil {
		return nil, err
	}
	return &Reader{file}, nil
}

// Next returns the next datagram as soon as its bytes have arrived, or io.EOF
// after the last. Its Data is lent until the next call. Every error is final.
func (r *Reader) Next() (Datagram, error) {
	var d pcap.Datagram
	if err := r.r.Next(&d); err != nil {
		return Datagram{}, cmp.Or(errors.Join(r.r.CutShort...), err)
	}
	return Datagram{Frame: d.Frame, Time: d.Time, Src: d.Src, Dst: d.Dst, Data: d.Data, Len: d.Len, ECN: udpx.ECN(d.ECN)}, nil
}
