package pcap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/netip"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/google/gopacket/layers"

	"github.com/udpfab/udpfab/internal/container"
)

// A Datagram is a UDP datagram, or a train of them that an offload had joined.
type Datagram struct {
	File     int // counted from 1, or 0 if only one file is being read
	Frame    int // in its file, counted from 1 as Wireshark does; of the last fragment, if several
	Time     time.Time
	Elapsed  time.Duration // since the capture's first frame
	Untimed  bool          // the file has no time for it, so Time is that of a frame nearby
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
	Frames     int
	Duration   time.Duration // from the first frame to the latest
	Dropped    uint64        // packets that the file says its writer missed
	Incomplete uint64        // datagrams that lack a fragment
	Headless   uint64        // frames that the snap length cut before the end of their headers
	Untimed    uint64        // frames stored without a time
	Unreadable Tally         // frames of link types that are not supported
	Skipped    Tally         // frames that hold other traffic
	CutShort   []error       // one for each file that ends too soon
}

// A File is a capture to be read. Its name, if it has one, goes before its errors.
type File struct {
	Name string
	io.Reader
}

// blame names the file in an error that does not name one already.
func (f File) blame(err error) error {
	if f.Name == "" || errors.As(err, new(*fs.PathError)) {
		return err
	}
	return fmt.Errorf("%s: %w", f.Name, err)
}

// A source is a file that is being read.
type source struct {
	File
	next   func(*frame) error
	frame  frame
	loaded bool // the frame has yet to be delivered
	index  int  // among several files, from 1
	frames int  // delivered so far
	// clock tells apart files that overlap in time, which may come from different hosts.
	// Files that follow one another share a number. It is set with the first frame.
	clock uint32
}

// A Reader reads the datagrams of one or more files, in order of time. A damaged
// file ends alone, and the others are read on. It is for one goroutine at a time.
type Reader struct {
	// LookInside makes the Reader yield the datagrams inside tunnels and ICMP
	// errors. Otherwise a tunnel over UDP is a datagram like any other.
	LookInside bool
	Stats

	queue      []*source // in order of their frames' times, so with those not yet begun first
	failure    error
	walk       walk
	partials   container.Recent[fragmentKey, partial]
	start      time.Time // of the first frame
	lastStamp  time.Time // the latest time that netfilter gave a packet
	unreadable int       // frames, of whatever link type
}

// NewReader reads enough of each file to recognise its format.
func NewReader(files ...File) (*Reader, error) {
	r := &Reader{Stats: Stats{Unreadable: Tally{}, Skipped: Tally{}}}
	r.partials.Limit = maxPartials
	for i, f := range files {
		switch next, err := open(f, &r.Stats); {
		case err == nil && len(files) == 1:
			r.queue = append(r.queue, &source{File: f, next: next})
		case err == nil:
			r.queue = slices.Insert(r.queue, 0, &source{File: f, next: next, index: i + 1})
		case len(files) > 1 && (errors.Is(err, errEmpty) || errors.Is(err, ErrCutShort)):
			// tcpdump leaves such a file when it is killed just after starting a new one.
			r.CutShort = append(r.CutShort, f.blame(err))
		default:
			return nil, f.blame(err)
		}
	}
	return r, nil
}

// Next reads the next datagram into d, whose Data is good until the next call. It
// reads no further than that, so a live capture is never held back. It returns
// io.EOF after the last one, also of a file that is cut short. Every error is final.
func (r *Reader) Next(d *Datagram) error {
	for len(r.queue) > 0 {
		if s := r.queue[0]; !s.loaded {
			r.load(s)
		} else if r.deliver(s, d) {
			return nil
		}
	}
	if r.failure != nil {
		return r.failure
	}
	if r.Frames > 0 && r.unreadable == r.Frames {
		return errors.New("cannot read " + r.Unreadable.Sorted()[0].What + "; " + LinkAdvice)
	}
	return io.EOF
}

// load reads the next frame of the queue's first source, and moves that to its place.
func (r *Reader) load(s *source) {
	err, rest := s.next(&s.frame), r.queue[1:]
	switch {
	case err == nil:
		i := sort.Search(len(rest), func(i int) bool { return !rest[i].frame.time.Before(s.frame.time) })
		copy(r.queue, rest[:i])
		r.queue[i], s.loaded = s, true
		return
	case errors.Is(err, io.EOF):
	case errors.Is(err, ErrCutShort):
		r.CutShort = append(r.CutShort, s.blame(err))
	case errors.Is(err, context.Canceled) && r.failure != nil: // every file reports the same Ctrl-C
	default:
		r.failure = errors.Join(r.failure, s.blame(err))
	}
	r.queue = slices.Delete(r.queue, 0, 1)
}

// deliver reports whether the frame that s holds is, or completes, a UDP datagram.
func (r *Reader) deliver(s *source, d *Datagram) bool {
	for s.frames == 0 && slices.ContainsFunc(r.queue, func(o *source) bool { return o.frames > 0 && o.clock == s.clock }) {
		s.clock++
	}
	s.frames++
	s.loaded = false
	fr := &s.frame
	*d = Datagram{File: s.index, Frame: s.frames, Time: fr.time, Untimed: fr.untimed}
	d.Place.Interface = Point(1).with(s.clock).with(fr.iface)
	d.Place.Point = d.Place.Interface.with(uint32(fr.direction))

	r.walk = walk{r: r, d: d, data: fr.data, length: max(int(min(fr.length, maxRecord)), len(fr.data))}
	found := r.walk.run(fr)

	r.Frames++
	if r.start.IsZero() {
		r.start = d.Time
	}
	d.Elapsed = d.Time.Sub(r.start)
	r.Duration = max(r.Duration, d.Elapsed)
	if d.Untimed {
		r.Untimed++
	}
	return found
}

// Kinds of traffic that are met at more than one layer.
const (
	OtherICMP = "ICMP that is not about rxd"
	IPsec     = "IPsec (encrypted; capture inside the tunnel)"
)

// These have what gopacket cannot name, or names obscurely.
var (
	linkNames = map[uint16]string{
		127: "Wi-Fi in monitor mode", 189: "USB", 197: "ERF", 220: "USB",
		242: "IP over InfiniBand", 247: "InfiniBand", 253: "netlink", 258: "Apple PKTAP",
	}
	etherNames = map[layers.EthernetType]string{
		0x8808: "Ethernet flow control", 0x8809: "LACP", 0x88cc: "LLDP", 0x88e5: "MACsec", 0x88f7: "PTP", 0x8915: "RoCE",
	}
)

func linkName(t uint16) string {
	if name := cmp.Or(linkNames[t], layers.LinkType(min(t, math.MaxUint8)).String()); name != "" && name != "UnknownLinkType" {
		return fmt.Sprintf("link type %d (%s)", t, name)
	}
	return fmt.Sprintf("link type %d", t)
}

func etherName(t layers.EthernetType) string {
	if t < etherMin {
		return "LLC, such as spanning tree"
	}
	if name := cmp.Or(etherNames[t], t.String()); name != "UnknownEthernetType" {
		return name
	}
	return fmt.Sprintf("EtherType %#04x", uint16(t))
}

func protocolName(p layers.IPProtocol) string {
	if p == layers.IPProtocolESP {
		return IPsec
	}
	if name := p.String(); name != "UnknownIPProtocol" {
		return name
	}
	return fmt.Sprintf("IP protocol %d", p)
}

// maxKinds bounds a Tally. Further kinds that have a number of 16 bits are counted together.
const maxKinds = 256

// A Tally counts frames by the name of their kind.
type Tally map[string]uint64

// Add counts one frame.
func (t Tally) Add(kind string) {
	for _, numbered := range [...]string{"UDP port", "EtherType", "link type"} {
		if len(t) >= maxKinds && strings.HasPrefix(kind, numbered) && t[kind] == 0 {
			kind = "other " + numbered + "s"
		}
	}
	t[kind]++
}

// A Count is the number of frames of one kind.
type Count struct {
	What   string `json:"what"`
	Frames uint64 `json:"frames"`
}

// Sorted returns the counts, largest first.
func (t Tally) Sorted() []Count {
	var counts []Count
	for kind, frames := range t {
		counts = append(counts, Count{kind, frames})
	}
	slices.SortFunc(counts, func(a, b Count) int { return cmp.Or(cmp.Compare(b.Frames, a.Frames), cmp.Compare(a.What, b.What)) })
	return counts
}
