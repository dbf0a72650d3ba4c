package decode

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/decode/pcap"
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
	file *pcap.Reader
	opts Options
	seen container.Recent[uint64, sightings] // by the hash of an identity
	// known has the wire of each pair of addresses, so that a packet too
	// damaged to be recognised is shown all the same.
	known       container.Recent[[2]netip.AddrPort, Wire]
	fabricAckAt time.Duration // of the latest ack on libfabric's wire

	train  pcap.Datagram // what is left of it
	size   int           // of the train's latest packet
	packet Packet
	plain  []byte // room for a decrypted body

	totals                                    Totals
	cut, inferred, malformed, noKey, wrongKey uint64
}

// NewDecoder reads enough of each file to tell that it is a capture. The files
// are then read as one, in order of time.
func NewDecoder(opts Options, files ...pcap.File) (*Decoder, error) {
	file, err := pcap.NewReader(files...)
	if err != nil {
		return nil, err
	}
	file.LookInside = true
	d := &Decoder{file: file, opts: opts, plain: make([]byte, 0, 1<<16)}
	d.known.Limit, d.seen.Limit = 4096, maxSightings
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
	p.Copy = d.isCopy(p)
	if p.Wire == Native && p.Native.Opaque && !p.Cut && p.Err == nil {
		d.decrypt(p)
	}
	d.count(p)
	return p, nil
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
	case !p.Cut || !errors.Is(err, wire.ErrShort):
		p.Err = err
	}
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

// Warnings says what keeps the results so far from being the whole story.
func (d *Decoder) Warnings() []string {
	var w Remarks
	s := &d.file.Stats
	for _, err := range s.CutShort {
		w = append(w, err.Error())
	}
	w.Add(s.Dropped, "packet", "the capture's writer fell behind and missed %s")
	w.Add(s.Untimed, "frame", "the capture has no time for %s, so round trips are left out, and rates and stalls are not reliable")
	for _, link := range s.Unreadable.Sorted() {
		w = append(w, fmt.Sprintf("skipped %s: cannot read %s; %s", Count(link.Frames, "frame"), link.What, pcap.LinkAdvice))
	}
	w.Add(s.Incomplete, "datagram", "skipped %s with IP fragments missing: they were lost, or a filter on ports left them out")
	w.Add(s.Headless, "frame", "skipped %s that the snap length cut before the end of the headers; capture with -s 256 or more")
	w.Add(d.cut, "packet", "the capture's snap length cut the payload of %s; any further messages in a cut part are not counted")
	w.Add(d.inferred, "packet", "the snap length hid %s inside GSO or GRO trains; their numbers are inferred and their contents are not counted")
	w.Add(d.malformed, "packet", "could not parse %s")
	if d.opts.Keys == nil {
		w.Add(d.noKey, "encrypted packet", "only the headers of %s can be read; give --key-log to see messages, acks and resends")
	} else {
		w.Add(d.noKey, "encrypted packet", "the key log has no key for %s")
	}
	w.Add(d.wrongKey, "encrypted packet", "the logged key does not open %s: the key is wrong, or the bytes were altered")
	return w
}
