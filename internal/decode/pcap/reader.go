package pcap

import (
	"errors"
	"io"
	"net/netip"
	"time"
)

// A Datagram is a UDP datagram, or a train of them that an offload had joined.
type Datagram struct {
	File     int // counted from 1, or 0 if only one file is being read
	Frame    int // in its file, counted from 1 as Wireshark does; of the last fragment, if several
	Time     time.Time
	Untimed  bool // the file has no time for it, so Time is that of a frame nearby
	Src, Dst netip.AddrPort
	Data     []byte // what was captured of the payload
	Len      int    // of the payload
	ECN      uint8
	Place    Place
	IPID     uint32 // zero if IP gave it none

	// ICMP is nil unless the frame is an ICMP error. The datagram is then the
	// one that the error quotes.
	ICMP *ICMP
}

// A Place says where a frame was seen.
type Place struct {
	// Hops is IP's time to live, added up over any tunnels. It falls at each
	// router, so of two sightings the one with more is nearer to the sender.
	Hops      uint16
	Interface Point
	Point     Point
}

// A Point is a hash of all that changes in a frame from hop to hop, such as its
// interface, direction, VLAN, tunnel and time to live.
type Point uint32

// with folds v into p, as a round of FNV-1a would.
func (p Point) with(v uint32) Point { return (p ^ Point(v)) * 16777619 }

// Stats count what a Reader has read.
type Stats struct {
	Start, End time.Time // of the first frame and of the latest
	Frames     int
	Dropped    uint64  // packets that the file says its writer missed
	Incomplete uint64  // datagrams that lack a fragment
	Headless   uint64  // frames that the snap length cut before the end of a UDP header
	Untimed    uint64  // frames stored without a time
	Unreadable Tally   // frames of link types that are not supported
	Skipped    Tally   // frames that hold something other than UDP
	CutShort   []error // one for each file that ends too soon
}

// A Reader reads the datagrams of a capture. It is for one goroutine at a time.
type Reader struct {
	// LookInside makes the Reader yield the datagrams inside tunnels and ICMP
	// errors. Otherwise a tunnel over UDP is a datagram like any other.
	LookInside bool

	files     *merger
	several   bool
	fragments reassembler
	lastStamp time.Time // the latest time that netfilter gave a packet
	icmp      ICMP
	stats     Stats
	err       error
}

// NewReader reads enough of each file to recognise its format. The files are
// then read as one capture, in order of time.
func NewReader(files ...File) (*Reader, error) {
	r := &Reader{several: len(files) > 1}
	merged, err := newMerger(files, &r.stats)
	if err != nil {
		return nil, err
	}
	r.files = merged
	return r, nil
}

// Next reads the next datagram into d, whose Data and ICMP are good until the
// next call. It returns io.EOF after the last one. Every error is final.
func (r *Reader) Next(d *Datagram) error {
	for r.err == nil {
		s := r.files.next()
		if s == nil {
			r.err = r.end()
		} else if r.read(s, d) {
			return nil
		}
	}
	return r.err
}

func (r *Reader) end() error {
	err, s := r.files.end(), &r.stats
	if errors.Is(err, io.EOF) && s.Frames > 0 && s.Unreadable.Total() == uint64(s.Frames) {
		return errors.New("cannot read " + s.Unreadable.Sorted()[0].What + "; " + LinkAdvice)
	}
	return err
}

// Stats returns the counts so far.
func (r *Reader) Stats() Stats {
	s := r.stats
	s.Incomplete, s.CutShort = r.fragments.incomplete(), r.files.cutShort
	return s
}

// Start returns the time of the first frame.
func (r *Reader) Start() time.Time { return r.stats.Start }

// read reports whether the frame that s holds is, or completes, a UDP datagram.
func (r *Reader) read(s *source, d *Datagram) bool {
	fr := &s.frame
	*d = Datagram{Frame: s.frames, Time: fr.time, Untimed: fr.untimed}
	if r.several {
		d.File = s.index
	}
	d.Place.Interface = Point(1).with(uint32(s.clock)).with(fr.iface)
	d.Place.Point = d.Place.Interface.with(uint32(fr.direction))

	w := walk{r: r, d: d, data: fr.data, length: fr.length, cut: fr.length > len(fr.data)}
	found := w.run(w.link(fr))

	r.stats.Frames++
	if r.stats.Start.IsZero() {
		r.stats.Start = d.Time
	}
	if d.Time.After(r.stats.End) {
		r.stats.End = d.Time
	}
	if d.Untimed {
		r.stats.Untimed++
	}
	return found
}
