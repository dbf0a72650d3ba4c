package decode

import (
	"errors"
	"io"
	"maps"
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
	Frames   int
	Duration time.Duration // from the first frame to the last
	Packets  uint64        // of rxd
	Copies   uint64        // further sightings of those, at other points
	ICMP     uint64        // errors about them
	Other    uint64        // UDP datagrams that are not rxd
	Filtered uint64        // UDP datagrams that the options left out
	// Skipped names the traffic that is not rxd, the commonest first.
	Skipped []pcap.Count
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

	datagram pcap.Datagram
	at       int // where the datagram's next packet starts
	size     int // of its packet before that
	packet   Packet
	plain    []byte // room for a decrypted body

	totals                                              Totals
	cut, inferred, headless, malformed, noKey, wrongKey uint64
	skipped                                             pcap.Tally // UDP datagrams and ICMP errors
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
	d := &Decoder{file: file, opts: opts, copies: newCopyFilter(), plain: make([]byte, 0, 1<<16)}
	d.known.Limit = 4096
	return d, nil
}

// Next returns the next packet, which is good until the next call. It returns
// io.EOF after the last, also if the file is cut short: that is a warning.
func (d *Decoder) Next() (*Packet, error) {
	g, p := &d.datagram, &d.packet
	if d.at >= g.Len {
		if err := d.nextDatagram(); err != nil {
			return nil, err
		}
	}
	if p.ICMP != nil {
		d.quotation()
		return p, nil
	}
	data := g.Data[min(d.at, len(g.Data)):]
	if p.Wire == Native {
		d.native(data, g.Len-d.at)
	} else {
		d.libfabric(data, g.Len-d.at)
	}
	d.at += p.Len
	p.Copy = d.copies.isCopy(p, g.IPID)
	if p.Wire == Native && p.Native.Opaque && !p.Cut && p.Err == nil {
		d.decrypt(data[:p.Len])
	}
	d.count(p)
	return p, nil
}

// nextDatagram reads up to a datagram of rxd, and sets what its packets share.
func (d *Decoder) nextDatagram() error {
	g, p := &d.datagram, &d.packet
	p.Wire = ""
	for p.Wire == "" {
		switch err := d.file.Next(g); {
		case errors.Is(err, pcap.ErrCutShort):
			g.Len = 0
			return io.EOF
		case err != nil:
			g.Len = 0
			return err
		case !d.opts.allow(g):
			d.totals.Filtered++
		case g.ICMP != nil:
			p.Wire = d.recognizeQuotation(g)
		default:
			p.Wire, d.size = d.recognize(g)
		}
	}
	d.at = 0
	p.File, p.Frame, p.Place, p.ICMP = g.File, g.Frame, g.Place, g.ICMP
	p.Time, p.Elapsed, p.Untimed = g.Time, g.Time.Sub(d.file.Start()), g.Untimed
	p.Src, p.Dst, p.Marked = g.Src, g.Dst, g.ECN == pcap.ECNMarked
	return nil
}

// recognize is like Recognize, but it also goes by what the two addresses have
// exchanged before, and counts what it rejects.
func (d *Decoder) recognize(g *pcap.Datagram) (Wire, int) {
	pair := [2]netip.AddrPort{g.Src, g.Dst}
	w, size := Recognize(g.Data, g.Len)
	if w != "" {
		d.known.Put(pair, w)
		return w, size
	}
	w, _ = d.known.Get(pair)
	switch {
	case len(g.Data) < min(g.Len, wire.HeaderLen) && (startsNative(g.Data) || g.Data[0] == fiwire.Version):
		d.headless++
		return "", 0
	case w == Native && len(g.Data) >= 2 && startsNative(g.Data):
		return w, g.Len
	case w == Libfabric && len(g.Data) > 0 && g.Data[0] == fiwire.Version:
		return w, LibfabricSize(g.Data, g.Len)
	}
	d.totals.Other++
	d.skipped.Add(otherTraffic(g))
	return "", 0
}

// recognizeQuotation returns the wire of the datagram that an ICMP error is
// about. Many routers quote nothing after the UDP header, and then only the
// addresses can tell.
func (d *Decoder) recognizeQuotation(g *pcap.Datagram) Wire {
	w, _ := Recognize(g.Data, g.Len)
	if w == "" {
		w, _ = d.known.Get([2]netip.AddrPort{g.Src, g.Dst})
	}
	if w == "" {
		d.skipped.Add(pcap.OtherICMP)
	}
	return w
}

// quotation makes the packet of an ICMP error. Of the packet at fault it keeps
// only a native header, which names the session.
func (d *Decoder) quotation() {
	g, p := &d.datagram, &d.packet
	d.at = g.Len
	p.Len, p.Cut, p.Inferred, p.Err = g.Len, false, false, nil
	p.Native.reset()
	if p.Native.Header.Parse(g.Data) != nil {
		p.Native.Header = wire.Header{}
	}
	p.Copy = d.copies.isCopy(p, g.IPID)
	if !p.Copy {
		d.totals.ICMP++
	}
}

var errLength = errors.New("its length field disagrees with the datagram")

// native decodes the packet that starts data, which is the captured part of rest bytes.
func (d *Decoder) native(data []byte, rest int) {
	p, n := &d.packet, &d.packet.Native
	p.Inferred = d.at > 0 && len(data) < min(rest, wire.HeaderLen)
	if p.Inferred {
		n.reset()
		p.Len, p.Cut, p.Err = min(d.size, rest), true, nil
		n.Len, n.Opaque = p.Len, true
		if n.Type == wire.TypeData {
			n.Number++
		}
		return
	}
	n.Header = wire.Header{}
	p.Err, p.Len = n.Parse(data), n.Len
	if n.Len < wire.HeaderLen || n.Len > rest {
		n.reset()
		p.Len, p.Err = rest, errLength
	}
	p.Cut, d.size = len(data) < p.Len, p.Len
}

// decrypt reads the body of an encrypted packet, if the key log has its key.
func (d *Decoder) decrypt(packet []byte) {
	p, n := &d.packet, &d.packet.Native
	var keys *keyChain
	if d.opts.Keys != nil {
		keys = d.opts.Keys.chain(n.Session)
	}
	failures := &d.noKey
	if keys != nil {
		if body, ok := keys.open(d.plain, &n.Header, packet); ok {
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
func (d *Decoder) libfabric(data []byte, rest int) {
	p, f := &d.packet, &d.packet.Libfabric
	p.Len = min(d.size, rest)
	p.Cut, p.Err = len(data) < p.Len, nil
	p.Inferred = d.at > 0 && len(data) < min(p.Len, fiwire.BaseLen)
	if p.Inferred {
		*f = successor(f)
		return
	}
	switch err := f.Parse(data[:min(p.Len, len(data))]); {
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
	if p.Copy {
		d.totals.Copies++
		return
	}
	d.totals.Packets++
	switch {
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
	t, s := d.totals, d.file.Stats()
	t.Frames, t.Duration = s.Frames, s.End.Sub(s.Start)
	all := make(pcap.Tally)
	maps.Copy(all, s.Skipped)
	for kind, frames := range d.skipped {
		all[kind] += frames
	}
	t.Skipped = all.Sorted()
	return t
}
