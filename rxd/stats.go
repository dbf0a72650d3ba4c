package rxd

import (
	"cmp"
	"errors"
	"maps"
	"net"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// Info gives an endpoint's limits and its link.
type Info struct {
	Wire      Wire
	Encrypted bool
	Context   int           // its number among the contexts of a scalable endpoint
	Link      udpx.LinkInfo // its name, and the reason for any fallback

	TxDepth, RxDepth int
	EagerLimit       int
	MaxMessage       int // bytes that an Alloc receive takes
	MaxInject        int // bytes that Inject copies
	MaxAtomic        int // bytes that one atomic covers
	MaxSpans         int
}

// Info returns the endpoint's limits and its link.
func (e *Endpoint) Info() Info {
	e.engine.Lock()
	defer e.engine.Unlock()
	c := &e.cfg
	return Info{
		Wire: c.Wire, Encrypted: e.hasSecret || c.TLS != nil, Context: int(e.context), Link: e.link.Info(),
		TxDepth: c.TxDepth, RxDepth: c.RxDepth, EagerLimit: c.EagerLimit, MaxMessage: c.MaxMessage,
		MaxInject: maxInject, MaxAtomic: wireLimits[e.cfg.Wire].atomic, MaxSpans: wireLimits[e.cfg.Wire].spans,
	}
}

// Traffic counts packets, and their bytes with our headers.
type Traffic struct {
	PacketsSent, PacketsReceived uint64
	BytesSent, BytesReceived     uint64
	Retransmits                  uint64 // packets that carried data again
	NeedlessRetransmits          uint64 // packets given up or probed for that arrived after all
	Probes                       uint64 // times that acks were overdue
	CongestionEvents             uint64 // cuts of a window for loss or ECN
	ECNMarks                     uint64 // on the packets sent, as peers report them
	RouteChanges                 uint64 // times that a path left a silent or congested route for a new source port
}

// A Limit is what keeps a session from sending what it has.
type Limit string

// The limits.
const (
	LimitNone     Limit = ""
	LimitWindow   Limit = "window"   // the congestion window or its pacing: the network
	LimitCredit   Limit = "credit"   // the peer holds many messages that it has not received
	LimitReceiver Limit = "receiver" // the peer's socket buffer, or how fast it empties it
	LimitSocket   Limit = "socket"   // our own link is full
)

var limits = [...]Limit{
	channel.LimitWindow: LimitWindow, channel.LimitCredit: LimitCredit,
	channel.LimitReceiver: LimitReceiver, channel.LimitSocket: LimitSocket,
}

// Limited is the time for which each Limit held data back.
type Limited struct{ Window, Credit, Receiver, Socket time.Duration }

func limited(l channel.Limited) Limited {
	return Limited{l[channel.LimitWindow], l[channel.LimitCredit], l[channel.LimitReceiver], l[channel.LimitSocket]}
}

// Stats are an endpoint's totals since it opened.
type Stats struct {
	Traffic
	Operations Operations
	Errors     Errors
	Limited    Limited           // summed over sessions
	Drops      map[string]uint64 // packets, by reason; docs/guarantees.md lists them
	Peers      int               // sessions now
	Unexpected int               // bytes of the budget that waiting messages hold now
	Allocated  uint64            // bytes in the endpoint's own buffers for messages above EagerLimit, now
	Link       udpx.LinkStats
	// AccessRefused counts the peers' writes, reads and atomics that failed with ErrAccess.
	AccessRefused uint64
	// PeersLost counts the open sessions that ended without a goodbye: the peer died, restarted or fell silent.
	// A server of package stream or rpc counts only the clients that fell silent, since the others may just have exited.
	PeersLost uint64
}

// Stats returns the endpoint's totals.
func (e *Endpoint) Stats() Stats { return e.ledger.stats() }

func (e *Endpoint) ownStats() Stats {
	e.engine.Lock()
	defer e.engine.Unlock()
	s := &e.stats
	operations, errs := e.completions.ended.read()
	return Stats{
		Traffic: Traffic(s.Traffic), Limited: limited(s.Limited(e.engine.Now())), Drops: maps.Clone(s.Drops),
		Peers: int(e.peers.live.Load()) - e.attached.members, Unexpected: s.Unexpected, Link: e.link.Stats().Link, AccessRefused: e.memory.refused,
		Operations: operations, Errors: errs, PeersLost: e.peers.lost,
		Allocated: e.inbound.allocator.reserved + e.inbound.allocator.spilled,
	}
}

// PeerStats describe the current session with a peer.
type PeerStats struct {
	Traffic
	Limit      Limit // now
	Limited    Limited
	Unexpected int // bytes of the budget that its waiting messages hold
	// Unanswered is how long the peer has owed an ack, as of the last poll. It
	// shows an outage in either direction, and is zero on the Libfabric wire.
	Unanswered time.Duration
	Paths      []PathStats // one for each rail or stripe; none for the endpoint itself
}

// PathStats describe one way to a peer.
type PathStats struct {
	Rail   int
	Remote netip.AddrPort
	Up     bool
	// RTT is the smoothed time until an ack is in hand. MinRTT is the least
	// that a round trip has spent in the network.
	RTT, MinRTT time.Duration
	Window      int // the congestion window, in bytes
	InFlight    int
	MaxPayload  int // the largest UDP payload in use
	BytesSent   uint64
	Fallback    string // what the path has been found not to carry; or empty
	// Mode names the rule of congestion control that now applies, such as
	// "slow-start"; docs/architecture.md lists them. It is empty on the Libfabric wire.
	Mode string
	// LocalPort is the spare port that the path sends from, or zero for the endpoint's own.
	LocalPort uint16
}

// PeerStats describes the session with a peer, and reports whether there is one.
func (e *Endpoint) PeerStats(to av.Addr) (PeerStats, bool) {
	stats, members, ok := e.engineOf(to).ownPeerStats(to)
	for _, member := range members {
		member.e.engine.Lock()
		if member.err == nil {
			more := member.stats()
			observe.Add(&stats.Traffic, more.Traffic)
			observe.Add(&stats.Limited, more.Limited)
			stats.Limit = cmp.Or(stats.Limit, more.Limit)
			stats.Paths = append(stats.Paths, more.Paths...)
		}
		member.e.engine.Unlock()
	}
	return stats, ok
}

func (e *Endpoint) ownPeerStats(to av.Addr) (stats PeerStats, members []*attachment, ok bool) {
	e.engine.Lock()
	defer e.engine.Unlock()
	d, err := e.resolve(to)
	defer e.peers.releaseAddress(d.address)
	if err != nil || len(d.address.sessions) == 0 {
		return PeerStats{}, nil, false
	}
	s := cmp.Or(d.bound, d.address.sessions[0])
	return s.stats(), s.attachment.members(), true
}

func (s *session) stats() PeerStats {
	from := s.conn.Stats()
	stats := PeerStats{
		Traffic: Traffic(from.Traffic), Limit: limits[from.Limit], Limited: limited(from.Limited), Unexpected: from.Unexpected,
		Unanswered: from.Unanswered,
	}
	for _, path := range from.Paths {
		stats.Paths = append(stats.Paths, PathStats(path))
	}
	return stats
}

// Operations counts the operations that have ended, with or without an error. A
// MultiRecv receive counts once for each message.
type Operations struct {
	Sends, Receives, Writes, Reads uint64
	Atomics                        uint64 // OpAtomic, OpFetch and OpCompare
}

// Errors counts the operations that have failed, by the error that they match.
// A Peek that finds nothing is not counted. Nor is a cancelled receive, since
// every server has spare ones to withdraw.
type Errors struct {
	Unreachable, PeerRestarted, Access uint64
	Canceled, Closed                   uint64 // Closed is net.ErrClosed
	Truncated, TooLarge                uint64
	Other                              uint64
}

// countedErrors are in the order of the fields of Errors. The first that matches counts.
var countedErrors = [...]error{ErrUnreachable, ErrPeerRestarted, ErrAccess, ErrCanceled, net.ErrClosed, ErrTruncated, ErrTooLarge}

// A tally keeps both counts.
type tally struct {
	byKind  [OpCompare + 1]uint64
	byError [len(countedErrors) + 1]uint64
}

// add counts n operations that have ended alike.
func (t *tally) add(kind Kind, n int, err error) {
	t.byKind[kind] += uint64(n)
	//nolint:errorlint // Wrapped, ErrNoMessage reports a claim that has failed.
	if err == nil || err == ErrNoMessage || kind == OpRecv && errors.Is(err, ErrCanceled) {
		return
	}
	i := 0
	for i < len(countedErrors) && !errors.Is(err, countedErrors[i]) {
		i++
	}
	t.byError[i] += uint64(n)
}

func (t *tally) read() (Operations, Errors) {
	k, e := t.byKind, t.byError
	return Operations{k[OpSend], k[OpRecv], k[OpWrite], k[OpRead], k[OpAtomic] + k[OpFetch] + k[OpCompare]},
		Errors{e[0], e[1], e[2], e[3], e[4], e[5], e[6], e[7]}
}
