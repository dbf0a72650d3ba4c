package decode

import (
	"errors"
	"fmt"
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
	Frames   int
	Duration time.Duration // from the first frame to the last
	Packets  uint64        // of rxd
	Copies   uint64        // left out, because they had been seen at another point
	Other    uint64        // UDP datagrams that are not rxd
	Filtered uint64        // UDP datagrams that the options left out
}

// A Decoder yields the rxd packets of one capture, each once. It is for one
// goroutine at a time.
type Decoder struct {
	file   *pcap.Reader
	opts   Options
	copies copyFilter
	// known has the wire of each pair of addresses, so that a packet too
	// damaged to be recognised is shown all the same.
	known recent.Map[[2]netip.AddrPort, Wire]

	datagram pcap.Datagram
	at, size int // where its next packet starts, and the size of the one before
	packet   Packet
	plain    []byte

	totals                                              Totals
	cut, inferred, headless, malformed, noKey, wrongKey uint64
	cutShort                                            error
}

// NewDecoder reads enough of r to tell that it is a capture.
func NewDecoder(r io.Reader, opts Options) (*Decoder, error) {
	file, err := pcap.NewReader(r)
	if err != nil {
		return nil, err
	}
	d := &Decoder{file: file, opts: opts, copies: newCopyFilter(), plain: make([]byte, 0, 1<<16)}
	d.known.Limit = 4096
	return d, nil
}

// Next returns the next packet, which is good until the next call. It returns
// io.EOF after the last, also if the file is cut short: that is a warning.
func (d *Decoder) Next() (*Packet, error) {
	for {
		if d.at >= d.datagram.Len {
			if err := d.nextDatagram(); err != nil {
				return nil, err
			}
		}
		p := &d.packet
		data := d.datagram.Data[min(d.at, len(d.datagram.Data)):]
		if p.Wire == Native {
			d.native(data, d.datagram.Len-d.at)
		} else {
			d.libfabric(data, d.datagram.Len-d.at)
		}
		d.at += p.Len
		if d.copies.isCopy(p, &d.datagram) {
			d.totals.Copies++
			continue
		}
		if p.Wire == Native && p.Native.Opaque && !p.Cut && p.Err == nil {
			d.unseal(data[:p.Len])
		}
		d.count(p)
		return p, nil
	}
}

// nextDatagram reads up to a datagram of rxd, and sets what its packets share.
func (d *Decoder) nextDatagram() error {
	g, p := &d.datagram, &d.packet
	for {
		if err := d.file.Next(g); err != nil {
			if g.Len = 0; errors.Is(err, pcap.ErrCutShort) {
				d.cutShort, err = err, io.EOF
			}
			return err
		}
		if !d.opts.allow(g) {
			d.totals.Filtered++
			continue
		}
		if p.Wire, d.size = d.recognize(g); p.Wire != "" {
			break
		}
	}
	d.at = 0
	p.Frame, p.Time, p.Src, p.Dst = g.Frame, g.Time, g.Src, g.Dst
	p.Elapsed, p.Marked = g.Time.Sub(d.file.Start()), g.ECN == 3
	return nil
}

func (d *Decoder) recognize(g *pcap.Datagram) (Wire, int) {
	pair := [2]netip.AddrPort{g.Src, g.Dst}
	w, size := Recognize(g.Data, g.Len)
	if w != "" {
		d.known.Put(pair, w)
		return w, size
	}
	switch w, _ = d.known.Get(pair); {
	case len(g.Data) < min(g.Len, wire.HeaderLen) && (startsNative(g.Data) || g.Data[0] == fiwire.Version):
		d.headless++
		return "", 0
	case w == Native && len(g.Data) >= 2 && startsNative(g.Data):
		return w, g.Len
	case w == Libfabric && len(g.Data) > 0 && g.Data[0] == fiwire.Version:
		return w, LibfabricSize(g.Data, g.Len)
	}
	d.totals.Other++
	return "", 0
}

var errLength = errors.New("its length field disagrees with the datagram")

// native decodes the packet that starts data, which is the captured part of rest bytes.
func (d *Decoder) native(data []byte, rest int) {
	p, n := &d.packet, &d.packet.Native
	if p.Inferred = d.at > 0 && len(data) < min(rest, wire.HeaderLen); p.Inferred {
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

func (d *Decoder) unseal(packet []byte) {
	n := &d.packet.Native
	var keys *keyChain
	if d.opts.Keys != nil {
		keys = d.opts.Keys.chain(n.Session)
	}
	if keys == nil {
		d.noKey++
	} else if body, ok := keys.open(d.plain, &n.Header, packet); ok {
		d.packet.Err = n.parseFrames(body)
	} else {
		d.wrongKey++
	}
}

// libfabric is like native.
func (d *Decoder) libfabric(data []byte, rest int) {
	p, f := &d.packet, &d.packet.Libfabric
	p.Len = min(d.size, rest)
	p.Cut, p.Err = len(data) < p.Len, nil
	if p.Inferred = d.at > 0 && len(data) < min(p.Len, fiwire.BaseLen); p.Inferred {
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
	return t
}

// Warnings says what keeps the results so far from being the whole story.
func (d *Decoder) Warnings() []string {
	var w []string
	warn := func(n uint64, noun, format string) {
		if n > 0 {
			w = append(w, fmt.Sprintf(format, Count(n, noun)))
		}
	}
	if d.cutShort != nil {
		w = append(w, d.cutShort.Error())
	}
	s := d.file.Stats()
	warn(s.Dropped, "packet", "the capture's writer fell behind and missed %s")
	warn(s.Untimed, "frame", "the capture has no time for %s, so round trips, rates and stalls are not reliable")
	if s.Unreadable > 0 {
		w = append(w, fmt.Sprintf("skipped %s: %v", Count(s.Unreadable, "frame"), s.LinkError))
	}
	warn(s.Incomplete, "datagram", "skipped %s with IP fragments missing: they were lost, or a filter on ports left them out")
	warn(s.Headless+d.headless, "frame", "skipped %s that the snap length cut before the end of the headers; capture with -s 160 or more")
	warn(d.cut, "packet", "the capture's snap length cut the payload of %s; any further messages in a cut part are not counted")
	warn(d.inferred, "packet", "the snap length hid %s inside GSO or GRO trains; their numbers are inferred and their contents are not counted")
	warn(d.malformed, "packet", "could not parse %s")
	if d.opts.Keys == nil {
		warn(d.noKey, "sealed packet", "only the headers of %s can be read; give --key-log to see messages, acks and resends")
	} else {
		warn(d.noKey, "sealed packet", "the key log has no key for %s")
	}
	warn(d.wrongKey, "sealed packet", "the logged key does not open %s: the key is wrong, or the bytes were altered")
	return w
}
