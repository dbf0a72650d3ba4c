package decode

import (
	"errors"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/decode/recent"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// Options choose what a Decoder yields. The zero value is every packet.
type Options struct {
	// A packet must have one of Hosts and one of Ports, at either end. An
	// empty list allows any.
	Hosts []netip.Prefix
	Ports []uint16
	Keys  *KeyLog
}

func (o *Options) allow(d *pcap.Datagram) bool {
	host := func(p netip.Prefix) bool { return p.Contains(d.Src.Addr()) || p.Contains(d.Dst.Addr()) }
	return (len(o.Hosts) == 0 || slices.ContainsFunc(o.Hosts, host)) &&
		(len(o.Ports) == 0 || slices.Contains(o.Ports, d.Src.Port()) || slices.Contains(o.Ports, d.Dst.Port()))
}

// Totals count what a Decoder has read.
type Totals struct {
	Packets  uint64        `json:"packets"` // of rxd
	Frames   int           `json:"frames"`
	Copies   uint64        `json:"copies"`            // further sightings of packets, at other points
	Other    uint64        `json:"other_datagrams"`   // UDP datagrams that are not rxd
	ICMP     uint64        `json:"icmp_errors"`       // about packets of rxd
	Skipped  []pcap.Count  `json:"skipped,omitempty"` // the traffic that is not rxd, the commonest first
	Filtered uint64        `json:"-"`                 // UDP datagrams that the options left out
	Duration time.Duration `json:"-"`                 // from the first frame to the last
}

// A Decoder yields the rxd packets of one capture, and the ICMP errors about
// them. It is for one goroutine at a time.
type Decoder struct {
	file   *pcap.Reader
	opts   Options
	copies copyFilter
	// known has the wire of each pair of addresses, so that a packet too
	// damaged to be recognised is shown all the same.
	known recent.Map[[2]netip.AddrPort, Wire]

	train  pcap.Datagram // what is left of it
	size   int           // of the train's latest packet
	packet Packet
	plain  []byte // room for a decrypted body

	totals                                    Totals
	cut, inferred, malformed, noKey, wrongKey uint64
}

// NewDecoder reads enough of r to tell that it is a capture.
func NewDecoder(r io.Reader, opts Options) (*Decoder, error) {
	return Merge([]pcap.File{{Reader: r}}, opts)
}

// Merge is like NewDecoder, for files that are to be read as one capture, in order of time.
func Merge(files []pcap.File, opts Options) (*Decoder, error) {
	file, err := pcap.NewReader(files...)
	if err != nil {
		return nil, err
	}
	file.LookInside = true
	d := &Decoder{file: file, opts: opts, plain: make([]byte, 0, 1<<16)}
	d.known.Limit, d.copies.seen.Limit = 4096, maxSightings
	return d, nil
}

// Next returns the next packet, which is good until the next call. It returns
// io.EOF after the last, also if the file is cut short: that is a warning.
func (d *Decoder) Next() (*Packet, error) {
	g, p := &d.train, &d.packet
	first := g.Len == 0
	for found := !first; !found; found = p.Wire != "" {
		if err := d.file.Next(g); err != nil {
			g.Len = 0
			return nil, err
		}
		p.Wire = d.recognize(g)
	}
	p.Datagram, p.Cut, p.Inferred, p.Err = *g, false, false, nil
	switch {
	case p.ICMP != nil:
		p.Native.reset()
		if p.Native.Header.Parse(p.Data) != nil {
			p.Native.Header = wire.Header{}
		}
	case p.Wire == Native:
		d.native(p, first)
	default:
		d.libfabric(p, first)
	}
	captured := min(p.Len, len(g.Data))
	p.Data, g.Data, g.Len = g.Data[:captured], g.Data[captured:], g.Len-p.Len
	p.Copy = d.copies.isCopy(p)
	if p.Wire == Native && p.Native.Opaque && !p.Cut && p.Err == nil {
		d.decrypt(p)
	}
	d.count(p)
	return p, nil
}

// recognize is like Recognize, but it also goes by the options and by what the
// two addresses have exchanged before, and counts what it rejects.
func (d *Decoder) recognize(g *pcap.Datagram) (w Wire) {
	if !d.opts.allow(g) {
		d.totals.Filtered++
		return ""
	}
	pair := [2]netip.AddrPort{g.Src, g.Dst}
	w, d.size = Recognize(g.Data, g.Len)
	if w != "" {
		d.known.Put(pair, w)
		return w
	}
	switch w, _ := d.known.Get(pair); {
	case g.ICMP != nil && w != "": // Many routers quote nothing after the UDP header.
		return w
	case g.ICMP != nil:
		d.file.Skipped.Add(pcap.OtherICMP)
	case len(g.Data) < min(g.Len, wire.HeaderLen) && (startsNative(g.Data) || g.Data[0] == fiwire.Version):
		d.file.Headless++
	case w == Native && len(g.Data) >= 2 && startsNative(g.Data):
		return w
	case w == Libfabric && len(g.Data) > 0 && g.Data[0] == fiwire.Version:
		d.size = LibfabricSize(g.Data, g.Len)
		return w
	default:
		d.totals.Other++
		d.file.Skipped.Add(otherTraffic(g))
	}
	return ""
}

var errLength = errors.New("its length field disagrees with the datagram")

// native decodes the first packet of what p has of a train, and gives p its length.
func (d *Decoder) native(p *Packet, first bool) {
	n := &p.Native
	if !first && len(p.Data) < min(p.Len, wire.HeaderLen) {
		n.reset()
		p.Len, p.Cut, p.Inferred = min(d.size, p.Len), true, true
		n.Len, n.Opaque = p.Len, true
		if n.Type == wire.TypeData {
			n.Number++
		}
		return
	}
	n.Header = wire.Header{}
	p.Err = n.Parse(p.Data)
	if n.Len < wire.HeaderLen || n.Len > p.Len {
		n.reset()
		p.Err = errLength
	} else {
		p.Len = n.Len
	}
	p.Cut, d.size = len(p.Data) < p.Len, p.Len
}

// decrypt reads the body of an encrypted packet, if the key log has its key.
func (d *Decoder) decrypt(p *Packet) {
	n, failures := &p.Native, &d.noKey
	if keys := d.opts.Keys.chain(n.Session); keys != nil {
		if body, ok := keys.open(d.plain, &n.Header, p.Data); ok {
			p.Err = n.parseFrames(body)
			return
		}
		failures = &d.wrongKey
	}
	if !p.Copy {
		*failures++
	}
}

// libfabric is like native.
func (d *Decoder) libfabric(p *Packet, first bool) {
	f := &p.Libfabric
	p.Len = min(d.size, p.Len)
	p.Cut = len(p.Data) < p.Len
	if !first && len(p.Data) < min(p.Len, fiwire.BaseLen) {
		*f, p.Inferred = successor(f), true
		return
	}
	switch err := f.Parse(p.Data[:min(p.Len, len(p.Data))]); {
	case err == nil:
		p.Err = f.Check(p.Len)
	case !p.Cut || !errors.Is(err, fiwire.ErrShort):
		p.Err = err
	}
}

// successor returns the likeliest packet to follow f in a train.
func successor(f *fiwire.Packet) fiwire.Packet {
	next := fiwire.Packet{Type: f.Type, Peer: f.Peer, Seq: f.Seq + 1, TxID: f.TxID, SegNo: f.SegNo + 1}
	switch {
	case !f.Type.Sequenced():
		next = *f
	case f.Type.IsOp() && f.Flags&fiwire.Inline != 0:
		next.Flags, next.SegNo, next.NumTargets = f.Flags, 0, f.NumTargets
	case f.Type.IsOp():
		next.Type, next.SegNo = fiwire.TypeData, 0
	}
	return next
}

func (d *Decoder) count(p *Packet) {
	switch {
	case p.Copy && p.ICMP != nil:
	case p.Copy:
		d.totals.Copies++
	case p.ICMP != nil:
		d.totals.ICMP++
	default:
		d.totals.Packets++
	}
	switch {
	case p.Copy:
	case p.Err != nil:
		d.malformed++
	case p.Inferred:
		d.inferred++
	case p.Cut:
		d.cut++
	}
}

// Totals returns the counts so far.
func (d *Decoder) Totals() Totals {
	t := d.totals
	t.Frames, t.Duration, t.Skipped = d.file.Frames, d.file.Duration, d.file.Skipped.Sorted()
	return t
}
