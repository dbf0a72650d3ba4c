// Package channel is the boundary between rxd's operations (matching, regions,
// atomics, completions) and a wire protocol that carries them reliably.
//
// A channel has no sockets, no clock and no goroutines. Every call in either
// direction runs under the endpoint's lock. A poll calls Receive for each
// packet, then Expire, then Transmit, then flushes the link and calls Flushed.
//
// A Handler may call any method of any Conn, and Dial, from inside an upcall.
// Apart from Cancel and Abort, a Conn's methods make no upcalls themselves: they note
// the work for the next Transmit.
package channel

import (
	"io"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// Config is what every channel is made from.
type Config struct {
	Host          Host
	Link          Link
	Rand          io.Reader // never fails
	Stats         *Stats
	PeerTimeout   time.Duration
	KeepAlive     time.Duration // the longest silence of an idle session; zero: it may lapse
	FailFast      bool          // an opening ends soon after an ICMP error
	MaxUnexpected int           // bytes that all peers together may hold beyond their Share
	EagerLimit    int
	Service       wire.Service // what the sessions' streams are for

	// Source returns the address that the link sends from to reach a peer, or the
	// zero value if there is no route. It is nil if there is no host to ask.
	Source func(peer netip.AddrPort) netip.Addr
}

// Link is the part of a udpx.Endpoint that a channel sends through.
type Link interface {
	Reserve(r *udpx.Route, size int) []byte
	Commit(udpx.Train)
	MaxPayload(udpx.Route) int
	Info() udpx.LinkInfo
}

// An Address names a peer.
type Address struct {
	netip.AddrPort
	Context uint8
}

// A Channel speaks a wire protocol over the endpoint's link.
type Channel interface {
	// Dial returns a new session, which opens once it has work. The caller
	// has no other session with that address.
	Dial(to Address, h Handler) Conn
	// Transmit does a bounded amount of its sessions' work, and reports whether
	// it sent anything. If parking is set, the endpoint is about to sleep, so
	// acks wait no longer for something to ride on.
	Transmit(now clock.Instant, parking bool) bool
	// Deadline returns when the channel next has work, or clock.Never. Work that
	// waits for room in the link does not count.
	Deadline() clock.Instant

	// Shutdown refuses new peers, and ends each session once its work is done.
	Shutdown()
	// Close ends every session at once with err. It may commit last packets.
	Close(now clock.Instant, err error)

	// Receive takes a datagram or a train. It keeps nothing that p lends.
	Receive(now clock.Instant, p *udpx.Packet)
	// Expire runs the timers that are due and reports whether there were any.
	Expire(now clock.Instant) bool
	// Flushed says when the link finished sending what Transmit committed.
	Flushed(now clock.Instant)
	// Failed reports a train that the link refused.
	Failed(udpx.Failure)
	// Complained reports an ICMP error, with as much of our packet as it quoted.
	Complained(now clock.Instant, e *udpx.ICMPError, quote []byte)
}

// A Conn is a session with one peer. After Handler.Closed only Settle may be called.
type Conn interface {
	// Submit queues op. The channel has it until Handler.OpDone, which comes exactly once.
	// If op is a fence that the peer refuses, the ordered operations behind it fail
	// next, unstarted, with ErrBehindFailure.
	Submit(op *Op)
	// Cancel makes the channel let go of the memory in op.Src and op.Dst now.
	// OpDone follows at once if op has not started, and otherwise at any time.
	// If op is a fence, the ordered operations behind it that have not started fail
	// at once with ErrBehindFailure. No other operation is disturbed.
	Cancel(op *Op)
	// Watch says whether something waits on the peer, so that its death must
	// be noticed even with no operation pending.
	Watch(on bool)
	// Abort ends the session with err, and tries once to tell the peer. Handler.Closed
	// follows at once, so Abort must not be called from inside an upcall.
	Abort(now clock.Instant, err error)

	// RequestBody asks for the first n bytes, n > 0, of an announced message to be
	// written to its Sink, starting over if it was asked for before. With n = 0
	// it stops an earlier RequestBody, and the message waits again. It reports false
	// if the wire cannot start over or stop; the first RequestBody then goes on.
	RequestBody(id, n uint64) bool
	// Settle hands a ticket back, once for each one given to the Handler. It
	// may be split into a call with only Reply and one with only Charge.
	// Settling an announced message that has not arrived drops it.
	Settle(t Ticket, s wire.Status)

	Stats() PeerStats
}

// MaxExpress is about where a copy starts to cost more than an Op.
const MaxExpress = 1024

// A Ticket stands for what an inbound message, or a write with data, holds.
type Ticket struct {
	ID     uint64 // names it to RequestBody
	Charge uint32 // bytes of the peer's budget, at most Overhead more than its length
	Reply  bool   // the channel wants to know when, and how, it ends
}

const (
	// Overhead is what the endpoint spends on a waiting message beside its bytes.
	Overhead = 256
	// Share is the part of the unexpected budget that is reserved for each peer.
	Share = 128 << 10
)

// Host is the operations layer, as a channel sees it.
type Host interface {
	// Admit says whether a peer may open a session.
	Admit(from Address) wire.Refusal
	// Accept hands over a session that a peer opened. If it replaces another,
	// that one is Closed next. It returns nil if there is no room after all.
	Accept(from Address, c Conn) Handler
}

// A Handler is the operations layer's side of one session. Inbound operations
// reach it in the order posted, and each write is finished before the next
// operation. It keeps no pointer to op, nor to a payload.
type Handler interface {
	// Opened says that a session made by Dial is up.
	Opened()
	// Moved says that the peer has proved a new address, in place of the last.
	Moved(to netip.AddrPort)
	// Joined says that another open session has proved to have the same other end.
	Joined(other Handler)
	// OpDone ends a submitted operation. Operations that fail together end in
	// the order submitted.
	OpDone(op *Op, err error)
	// ExpressDone is OpDone for the messages given to native.Conn.Append, up to a position.
	ExpressDone(pos uint64, err error, started bool)
	// Idle says that the session has been unused for a while.
	Idle()
	// Closed is the last upcall. Every Op has had its OpDone, and every Sink
	// and Source its Finish, before it.
	Closed(err error)

	// DeliverRun is a shortcut for messages with at most a tag. It returns how many of
	// them went to receives, and so need no ticket. Of the Conn it calls
	// only Watch.
	DeliverRun(run *Run) int
	// DeliverWhole hands over a whole message.
	DeliverWhole(op *wire.Op, t Ticket, payload []byte)
	// BeginEager starts a message whose bytes follow unasked, charged in full.
	BeginEager(op *wire.Op, t Ticket) Sink
	// Announce offers a message whose bytes wait for Conn.RequestBody.
	Announce(op *wire.Op, t Ticket) Sink

	// Write starts a write. The Sink is nil unless the status is OK.
	Write(op *wire.Op, t Ticket) (Sink, wire.Status)
	// Read starts a read. The Source is nil unless the status is OK.
	Read(op *wire.Op) (Source, wire.Status)
	// Atomic applies an atomic. For Fetch and Compare, result has op.Len bytes.
	Atomic(op *wire.Op, operands, result []byte) wire.Status
}

// A Sink takes the bytes of an inbound message or write.
type Sink interface {
	// Put stores b at an offset, within the length announced or fetched.
	Put(b []byte, offset uint64)
	// Finish says that all bytes have arrived, or else that they never will.
	// It returns a write's outcome. It is the last call, except that a whole
	// message whose Reply is still owed can be withdrawn by Finish(false).
	Finish(whole bool) wire.Status
}

// A Source gives the bytes of an inbound read.
type Source interface {
	// Get fills b from an offset. It fails once the region has closed.
	Get(b []byte, offset uint64) wire.Status
	// Finish is the last call, and says whether the read was served. It returns the outcome.
	Finish(whole bool) wire.Status
}

// A StreamCarrier is a Conn that can carry streams.
type StreamCarrier interface {
	// Carry gives the session its streams, before any packet of data.
	Carry(*mux.Set)
}
