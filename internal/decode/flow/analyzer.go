// Package flow follows the conversations in a capture, measures them, and says
// in plain words what went wrong.
//
// It makes one pass and keeps bounded state, so a capture of any size takes
// the same memory. Whatever can grow has a limit, and those limits shrink as
// flows multiply.
package flow

import (
	"fmt"
	"math/bits"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/decode"
)

const (
	// MaxFlows is how many flows are followed. Later ones are only counted.
	MaxFlows = 8192

	// The flows share room for this many entries in each kind of table.
	sharedEntries = 1 << 17
	maxRanges     = 256
)

// An End is one endpoint in a flow.
type End struct {
	Addr    netip.AddrPort
	Context uint8
}

func (e End) String() string {
	if e.Context != 0 {
		return fmt.Sprintf("%v/%d", e.Addr, e.Context)
	}
	return e.Addr.String()
}

// MarshalText returns the same as String.
func (e End) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

func (e End) isWildcard() bool { return e.Addr.Addr().IsUnspecified() }

// learnsFrom reports whether e is a wildcard whose port p has, so that p may give its address.
func (e End) learnsFrom(p *decode.Packet) bool {
	return e.isWildcard() && (e.Addr.Port() == p.Src.Port() || e.Addr.Port() == p.Dst.Port())
}

// wildcard returns e as a tap writes it before it has learned its own address.
func (e End) wildcard() End {
	ip := netip.IPv6Unspecified()
	if e.Addr.Addr().Is4() {
		ip = netip.IPv4Unspecified()
	}
	return End{netip.AddrPortFrom(ip, e.Addr.Port()), e.Context}
}

// limits bound the tables of each flow.
type limits struct {
	entries int // its share of sharedEntries
	ranges  int // in a set
	points  int // in a Series; zero if no traces are kept
}

// An Analyzer takes a capture's packets in order. It is for one goroutine at a time.
type Analyzer struct {
	flows   []*flow
	sides   map[[2]End]*side // by sender and receiver
	streams map[uint64]*stream
	// origins has the side that will put each id of a handshake in its Session
	// field. It finds that side whatever a NAT has done to the addresses.
	origins container.Recent[uint64, origin]
	bodies  container.Recent[bodyKey, *rangeSet]
	limit   limits
	skipped uint64

	heldBytes int // by the frame readers of calls
}

// NewAnalyzer returns an Analyzer, which keeps a Trace of each direction if asked to.
func NewAnalyzer(traces bool) *Analyzer {
	a := &Analyzer{sides: make(map[[2]End]*side), streams: make(map[uint64]*stream)}
	a.bodies.Limit, a.origins.Limit = 1<<14, 2*MaxFlows
	if traces {
		a.limit.points = maxPoints
	}
	return a
}

// A flow is all that passed between two ends, over any number of sessions and rails.
type flow struct {
	Report
	start, end time.Duration
	sides      [2]*side // the first spoke first
	tls        run      // the packets of a TLS handshake
	copied     bool     // some of its packets were seen at more than one point
	untimed    bool     // the capture has no time for some of its packets
}

// Add takes the next packet, and does not keep it.
func (a *Analyzer) Add(p *decode.Packet) {
	switch s := a.sender(p); {
	case s == nil:
	case !p.Copy && p.ICMP == nil:
		a.addFirstSighting(s, p)
	case !p.Copy:
		s.bounced(p)
	case p.ICMP == nil && p.Err == nil:
		a.addCopy(s, p)
	}
}

func (a *Analyzer) addFirstSighting(s *side, p *decode.Packet) {
	s.flow.untimed = s.flow.untimed || p.Untimed
	s.flow.end = max(s.flow.end, p.Elapsed)
	s.place, s.port = p.Place, p.Src.Port()
	s.Packets++
	s.WireBytes += uint64(p.Len)
	switch {
	case p.Err != nil:
	case p.Wire == decode.Native:
		a.native(s, p)
	default:
		s.libfabric(p)
	}
	if s.flow.copied {
		s.timeAtStations(p)
	}
}

// ends returns the sender and the receiver that p names.
func ends(p *decode.Packet) (src, dst End) {
	src, dst = End{Addr: p.Src}, End{Addr: p.Dst}
	if p.Wire == decode.Native && p.Err == nil {
		src.Context, dst.Context = p.Native.From, p.Native.To
	}
	return src, dst
}

// sender returns the side that sent p, or nil if there is no room for its flow.
// Neither a copy nor an ICMP error starts a flow.
func (a *Analyzer) sender(p *decode.Packet) *side {
	if s := a.sideBySession(p); s != nil {
		return s
	}
	src, dst := ends(p)
	s := a.sides[[2]End{src, dst}]
	if s != nil || p.Copy || p.ICMP != nil {
		return s
	}
	for _, key := range [...][2]End{{src.wildcard(), dst}, {src, dst.wildcard()}} {
		if old := a.sides[key]; old != nil && old.From == key[0] && old.To == key[1] {
			s = old
		}
	}
	if s == nil {
		if len(a.flows) == MaxFlows {
			a.skipped++
			return nil
		}
		s = a.newFlow(p).sides[0]
	}
	s.From, s.To, s.peer.From, s.peer.To = src, dst, dst, src
	a.sides[[2]End{dst, src}], a.sides[[2]End{src, dst}] = s.peer, s
	return s
}

func (a *Analyzer) newFlow(p *decode.Packet) *flow {
	f := &flow{Report: Report{Type: "flow", Wire: p.Wire, Findings: []Finding{}}, start: p.Elapsed, end: p.Elapsed, sides: [2]*side{{}, {}}}
	for i, s := range f.sides {
		*s = side{flow: f, peer: f.sides[1-i], limit: &a.limit, incidents: make(map[Kind]incident)}
	}
	a.flows = append(a.flows, f)
	// Each time that the flows double in number, their shares are halved.
	if n := len(a.flows); bits.OnesCount(uint(n)) == 1 {
		share := sharedEntries / n
		a.limit = limits{share, min(share, maxRanges), min(share, a.limit.points)}
		for _, f := range a.flows {
			f.sides[0].shrink()
			f.sides[1].shrink()
		}
	}
	return f
}

// Finish returns the flows in order of appearance, given the time of the
// capture's last frame. Nothing may be added afterwards.
func (a *Analyzer) Finish(end time.Duration) []*Report {
	reports := make([]*Report, len(a.flows))
	for i, f := range a.flows {
		for _, s := range f.sides {
			for _, st := range s.streams {
				a.finish(st, end)
			}
		}
		reports[i] = f.report(end)
	}
	return reports
}

// Warnings says what limits the reports. Call it after Finish.
func (a *Analyzer) Warnings() []string {
	var w decode.Remarks
	w.Add(a.skipped, "packet", fmt.Sprint("only the first ", MaxFlows, " flows are summarised, which leaves out %s; choose with --host or --port"))
	var missed uint64
	for _, f := range a.flows {
		missed += f.sides[0].Missed + f.sides[1].Missed
	}
	w.Add(missed, "packet", "the capture lacks %s that the receiver acknowledged, so counts are low; give tcpdump a larger -B or a smaller -s")
	return w
}
