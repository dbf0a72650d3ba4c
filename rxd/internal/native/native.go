// Package native is rxd's own reliable protocol, as docs/protocol.md specifies
// it. It has no sockets, no clock and no goroutines; see package channel for
// how it is driven.
//
// A conn is one session, and is made of parts that each own their state:
//
//   - The initiator turns our operations into records and ends them, and the
//     target serves the peer's.
//   - The chunkWriter and the chunkReader carry those records in ordered
//     lanes, and large messages and reads beside them as unordered bodies.
//   - A mux.Set has the streams of packages stream and rpc, if the endpoint is theirs.
//   - sendCredit and recvCredit bound the messages that wait for a receive.
//   - Each path puts the streams into packets. It has its own packet numbers,
//     MTU, loss recovery (package recovery) and window (package congestion).
//     Package routes says when it should move to another source port.
//   - A hello opens the session, by the steps of package handshake.
//   - liveness notices when the peer has gone. Its watchdog notices when the peer is there, and yet nothing moves.
package native

import (
	"encoding/binary"
	"io"
	"log/slog"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// Options are the settings that only this wire has.
type Options struct {
	// Secrets seal every session if there are any. The first is offered first.
	Secrets [][]byte
	// TLS, in place of Secrets, has each peer prove a certificate. It needs the next three.
	TLS *tlsauth.Policy
	// Offload runs job on another goroutine, and afterwards done in the poll.
	Offload func(job func(), done func(now clock.Instant))
	// ExpectedNames returns the names under which the application has inserted an address.
	ExpectedNames func(channel.Address) []string
	Logger        *slog.Logger

	KeyLog io.Writer
	// KeyLifetime is how many packets a key seals. Zero means the default.
	KeyLifetime uint64
	// Paths is how many stripes a session should have. Zero leaves that to the peer, or else to demand.
	Paths int

	// Context is this endpoint's number among Contexts behind one address.
	// Forward takes a datagram that is for one of the others.
	Context  uint8
	Contexts int
	Forward  func(to uint8, p udpx.Packet)

	// Engines is over how many shards the endpoint can spread sessions, and Shard is this
	// one's number. If there are several, Steer sees each packet that does not name this
	// shard, and reports whether it has taken it.
	Engines int
	Shard   uint8
	Steer   func(h wire.Header, p udpx.Packet) bool
}

// A Channel is one endpoint's side of the protocol.
type Channel struct {
	channel.Config
	opts     Options
	info     udpx.LinkInfo
	now      clock.Instant // as last told
	draining bool          // Shutdown or Close has been called

	sessions   sessionTable
	tentatives container.Ring[uint64] // ids of the latest sessions that peers began, oldest first
	cookies    handshake.Cookies
	tls        handshake.TLS

	timers    channel.Timers[conn]  // it holds every conn
	active    container.Ring[*conn] // those that may have something to send
	budget    unit.Bytes            // left to the current Transmit
	committed bool                  // since Transmit last returned
	linkFull  bool
	unstamped []*path // of each train since the last Flushed

	credit     creditPool
	earlyBytes unit.Bytes // held by all lanes for want of an earlier chunk
	focus      focus
	ports      routes.Ports
	linkBuffer linkBuffer

	// Scratch space and free lists, which keep the steady state from allocating.
	frames    wire.Frames
	record    wire.Record
	template  wire.HeaderTemplate
	ack       wire.Ack
	run       channel.Run
	plaintext []byte
	scratch   []byte
	bytes     container.Bytes
	partials  container.Pool[partial]
	outBodies container.Pool[outBody]
	inBodies  container.Pool[inBody]
}

// New returns a channel.
func New(cfg channel.Config, opts Options) *Channel {
	ch := &Channel{Config: cfg, opts: opts, info: cfg.Link.Info(), sessions: sessionTable{byEndpoint: chains[uint64]{link: 1}}}
	ch.credit = creditPool{size: unit.Bytes(cfg.MaxUnexpected), free: unit.Bytes(cfg.MaxUnexpected)}
	ch.linkBuffer.size = max(unit.Bytes(ch.info.RecvBuffer)*3/4, wire.WindowUnit)
	ch.scratch = make([]byte, 0, wire.MaxRecordHeader)
	ch.ports.Link, _ = cfg.Link.(udpx.PortOpener)
	_, _ = io.ReadFull(ch.Rand, ch.cookies[:]) // It never fails.
	ch.tls = handshake.TLS{Timeout: cfg.PeerTimeout, Offload: ch.offload, Send: ch.sendStateless}
	return ch
}

func (ch *Channel) sealed() bool { return len(ch.opts.Secrets) > 0 || ch.opts.TLS != nil }

// Dial implements channel.Channel.
func (ch *Channel) Dial(to channel.Address, h channel.Handler) channel.Conn {
	return ch.dial(sessionKey{Address: to}, h)
}

func (ch *Channel) dial(to sessionKey, h channel.Handler) *conn {
	c := ch.newConn(to, udpx.Route{Peer: to.AddrPort, Context: to.Context}, ch.newID())
	c.handler, c.paths.initiator = h, true
	c.Activate()
	return c
}

func (ch *Channel) random64() uint64 {
	b := ch.scratch[:8]
	_, _ = io.ReadFull(ch.Rand, b)
	return binary.LittleEndian.Uint64(b)
}

// newID returns an id that is not zero and not in use.
func (ch *Channel) newID() uint64 { return ch.newIDLike(func(id uint64) uint64 { return id }) }

// newIDLike is newID for an id whose random bits have passed through shape.
func (ch *Channel) newIDLike(shape func(uint64) uint64) uint64 {
	for {
		id := shape(ch.random64())
		if ch.opts.Steer != nil {
			id = wire.WithShard(id, ch.opts.Shard)
		}
		if id != 0 && ch.sessions.byID.Get(id) == nil {
			return id
		}
	}
}

// maxBackoff keeps retries frequent enough that a partition which ends just
// short of the timeout goes unnoticed.
func (ch *Channel) maxBackoff() time.Duration { return min(ch.PeerTimeout/32, time.Second) }

// beginRun takes the time, and excuses the peers if we have been paused.
func (ch *Channel) beginRun(now clock.Instant) {
	ch.now = now
	if pause := ch.timers.OnRun(now, ch.PeerTimeout); pause > 0 {
		for _, c := range ch.timers.Values() {
			c.liveness.excuse(now, pause)
		}
	}
}

// Expire implements channel.Channel.
func (ch *Channel) Expire(now clock.Instant) bool {
	ch.beginRun(now)
	ch.ports.Expire(now)
	fired := ch.tls.Expire(now)
	for n := ch.timers.Len(); n > 0 && ch.timers.First() <= now; n-- {
		_, c := ch.timers.Min()
		if c.deadline() <= now {
			fired = true
			c.expire()
		}
		if c.state != closed {
			ch.timers.Set(&c.timer, c.deadline(), c)
		}
	}
	return fired
}

// Deadline implements channel.Channel.
func (ch *Channel) Deadline() clock.Instant {
	if ch.active.Len() > 0 && !ch.linkFull {
		return ch.now
	}
	others := earliest(ch.tls.Deadline(), ch.ports.CloseAt)
	// Timers are moved later only lazily, so bring the first up to date.
	for ch.timers.Len() > 0 {
		at, c := ch.timers.Min()
		deadline := c.deadline()
		if deadline == at {
			return min(at, others)
		}
		ch.timers.Set(&c.timer, deadline, c)
	}
	return others
}

// transmitBudget is how much one poll sends before it looks for acks and
// small messages again: a few full trains.
const transmitBudget = 256 << 10

// Transmit implements channel.Channel.
func (ch *Channel) Transmit(now clock.Instant, parking bool) bool {
	ch.beginRun(now)
	if parking {
		ch.timers.Visit(now.Add(recovery.AckDelay), (*conn).hurryAcks)
	}
	ch.budget, ch.linkFull = transmitBudget, false
	for n := ch.active.Len(); n > 0 && ch.budget > 0; n-- {
		c := *ch.active.At(0)
		ch.active.Pop()
		c.active = false
		c.transmit()
		if c.state != closed {
			c.wakeBy(c.deadline())
		}
	}
	ch.tls.Transmit()
	committed := ch.committed
	ch.committed = false
	return committed
}

// Flushed implements channel.Channel.
func (ch *Channel) Flushed(now clock.Instant) {
	for i, p := range ch.unstamped {
		p.sent.Stamp(now)
		ch.unstamped[i] = nil
	}
	ch.unstamped = ch.unstamped[:0]
}

// Failed implements channel.Channel. The packets are recovered like any loss.
func (ch *Channel) Failed(f udpx.Failure) {
	if c := ch.sessions.byID.Get(f.Token); c != nil {
		ch.Stats.Drop(channel.DropSendFailed)
		c.liveness.sendErr = f.Err
		for _, p := range c.paths.all {
			p.onSendFailure(f)
		}
		c.failIfUnroutable(f)
	}
}

// Shutdown implements channel.Channel.
func (ch *Channel) Shutdown() {
	ch.draining = true
	for _, c := range ch.timers.Values() {
		c.Activate()
	}
}

// Close implements channel.Channel.
func (ch *Channel) Close(now clock.Instant, err error) {
	ch.now, ch.draining = now, true
	ch.tls.StopAccepting(func(channel.Address) bool { return true })
	for _, c := range ch.timers.Values() {
		c.abandon(err)
	}
}

// sendStateless sends packets that belong to no open session. They have one size, but the last may be shorter.
func (ch *Channel) sendStateless(route *udpx.Route, packets []byte, token uint64) {
	for h := new(wire.Header); h.Parse(packets) == nil; {
		buf := ch.Link.Reserve(route, h.Len)
		if buf == nil {
			return
		}
		n := copy(buf, packets)
		ch.Link.Commit(udpx.Train{Len: n, Token: token})
		packets = packets[n:]
		ch.committed = true
		ch.Stats.PacketsSent += uint64((n + h.Len - 1) / h.Len)
		ch.Stats.BytesSent += uint64(n)
	}
}

// sendBack sends a stateless packet to where the one with header to came from.
func (ch *Channel) sendBack(route udpx.Route, to *wire.Header, h wire.Header, body []byte) {
	h.To, h.From, route.Context = to.From, to.To, to.From
	ch.sendStateless(&route, h.Append(ch.scratch, body), 0)
}
