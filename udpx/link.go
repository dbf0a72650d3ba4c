package udpx

import (
	"net/netip"
	"strings"
	"time"
)

// A Driver opens links: kernel sockets, AF_XDP, shared memory, several rails,
// or a wrapper round any of them.
type Driver interface {
	Open(LinkConfig) (Link, error)
}

// A LinkConfig says what link an endpoint needs.
type LinkConfig struct {
	// Addr is the address to bind. An unset IP means every address of both
	// families, and port 0 means any port.
	Addr netip.AddrPort
	// DontFragment makes a datagram that exceeds the path's MTU vanish or
	// fail, for a caller that discovers the MTU itself. Where the system does
	// not allow that, MaxPayload stays small and LinkInfo.Fallback says why.
	DontFragment bool
	// Contexts, if above 1, makes the link number Context of that many that
	// share Addr. They are opened in order, the later ones with the port that
	// the first was given. Each gets the datagrams whose byte at ContextOffset
	// is its number, and link 0 gets the rest. A train goes whole to where its
	// first datagram belongs. Close them together, since closing one may send
	// the others' datagrams astray. A driver that cannot share the port fails
	// with errors.ErrUnsupported, and one that cannot steer says so in Fallback.
	Contexts, Context, ContextOffset int
}

// A Link moves datagrams in batches, through buffers that it lends. No method
// blocks, and the caller makes one call at a time.
//
// Further abilities are optional interfaces, such as [Multicaster],
// [PortOpener] and [ICMPWatcher].
type Link interface {
	// Recv fills pkts with what has arrived and returns how many. Their Data
	// is lent until the next Recv or Close. An error means that the link is
	// broken for good.
	Recv(pkts []Packet) (int, error)

	// Reserve lends room for a train of datagrams of size bytes each: at
	// least one, and a whole number of them. The caller builds them in place
	// and calls Commit; any other call gives the room back. Reserve returns
	// nil if the link is full, and Flush may then make room. Size is between
	// 1 and LinkInfo.MaxDatagram. The link does not keep r.
	Reserve(r *Route, size int) []byte

	// Commit queues the train that was built in the room last reserved.
	Commit(Train)

	// Flush sends the queued trains, in order for each route. It calls failed
	// for each one that was refused, and reports whether some must wait for
	// room and a later Flush.
	Flush(failed func(Failure)) (pending bool)

	// Arm asks for one wake-up through w, for when Recv has something or,
	// if the link was full, when it has room. It reports true if it knows
	// that to be so already; the caller then does not sleep.
	Arm(w *Waker) (ready bool)

	// MaxPayload returns the largest datagram that leaves along r in one
	// piece, as far as this host knows. It may make system calls.
	MaxPayload(r Route) int

	Info() LinkInfo
	Stats() LinkStats
	Close() error
}

// A Multicaster is a Link that can join multicast groups. An empty interface
// name lets the system choose.
type Multicaster interface {
	JoinGroup(group netip.Addr, iface string) error
	LeaveGroup(group netip.Addr, iface string) error
}

// A Route says where a datagram goes or came from. Sending along a received
// packet's Route answers it. IPv4 addresses are never in mapped form.
type Route struct {
	Peer    netip.AddrPort
	Local   netip.Addr // our address; unset on a send: the system chooses
	Rail    uint8      // an index into LinkInfo.Rails
	Context uint8      // on a send: the byte at the peer's ContextOffset
	Port    uint16     // our spare port, from a PortOpener; zero: the link's own
}

// ECN is the two-bit congestion field of an IP header.
type ECN uint8

// The values of RFC 3168.
const (
	NotECT ECN = iota
	ECT1
	ECT0
	CE
)

// A Packet is a received datagram, or a train of them from one sender.
type Packet struct {
	Route Route
	Data  []byte
	// Segment, if not zero, is the size of each datagram in Data. The last
	// may be shorter.
	Segment int
	// Age is how long it had waited in this host when Recv returned it, or
	// zero if the link cannot tell.
	Age time.Duration
	ECN ECN
}

// A Train describes the datagrams built in reserved room. All but the last
// have the reserved size.
type Train struct {
	Len   int    // bytes used in all; zero sends one empty datagram
	Token uint64 // returned in a Failure
	ECN   ECN
}

// A Failure reports a train that the link could not send, in whole or part.
type Failure struct {
	Route Route
	Token uint64
	Err   error // wraps the system's error, such as syscall.EMSGSIZE
}

// LinkInfo describes a link.
type LinkInfo struct {
	Name        string // "sockets", "xdp-zerocopy", "xdp-copy", "shm", ...
	Fallback    string // what was wanted and could not be had, and why; or empty
	LocalAddr   netip.AddrPort
	Rails       []netip.AddrPort // the address of each rail, if there are several
	MaxDatagram int              // the largest size that Reserve takes
	GSO, GRO    bool             // whether trains leave and arrive in one piece
	ECN         bool             // whether Packet.ECN has the bits that arrived

	// SlowSparePorts is for a link to set if its spare ports are slower than its own port, as
	// when only that bypasses the kernel. A session of rxd that has moved to one then comes back.
	SlowSparePorts bool

	// RecvBuffer is about how many bytes of full-sized datagrams can wait
	// for Recv without loss, and RecvBufferAsked how many the link asked for.
	RecvBuffer, RecvBufferAsked int
}

// fallBack adds a reason to Fallback.
func (i *LinkInfo) fallBack(reason string) {
	i.Fallback = strings.TrimPrefix(i.Fallback+"; "+reason, "; ")
}

// LinkStats counts a link's work since it opened.
type LinkStats struct {
	RxPackets, RxBytes uint64 // datagrams, not trains
	TxPackets, TxBytes uint64
	RxCalls, TxCalls   uint64 // system calls that moved data
	RxDropped          uint64 // lost in this host, for want of buffer room
	TxErrors           uint64 // datagrams in trains that were refused

	// Extra has the counters of one kind of link, by snake_case name.
	Extra map[string]uint64
}

// A Wrapper is a Link round another, whose optional interfaces it lets [As]
// find. It must pass Route.Port on in both directions.
type Wrapper interface {
	// Unwrap returns the link underneath, or nil to hide it.
	Unwrap() Link
}

// As returns the first link that is a T, of l and those that it wraps.
func As[T any](l Link) (T, bool) {
	for {
		if t, ok := l.(T); ok {
			return t, true
		}
		w, ok := l.(Wrapper)
		if !ok {
			var none T
			return none, false
		}
		l = w.Unwrap()
	}
}

// A PortOpener is a Link that can send and receive at spare ports beside its
// own. Switches choose among equal routes by a hash of the ports, so each port
// is a new draw of a route, in both directions.
type PortOpener interface {
	// OpenPort binds a port that the system chooses, at the link's address.
	// Route.Port names it.
	OpenPort() (uint16, error)
	// ClosePort frees such a port. Like Close, it ends the loan of what Recv
	// returned, and drops what has not been flushed.
	ClosePort(port uint16)
}

// An ICMPWatcher is a Link that can pass on the network's complaints.
type ICMPWatcher interface {
	// WatchICMP has report called for each ICMP error from now on, from inside
	// the link's other methods. quote is as much of the datagram's payload as the
	// error had, and is lent for the call. report must not use the link.
	// A link that is also a PortOpener must set ICMPError.Port.
	WatchICMP(report func(e ICMPError, quote []byte))
}
