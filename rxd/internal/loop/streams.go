package loop

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A stream's id says who opened it, as seen by the sender of the frame. So a set
// that is given its own frames holds both ends of each stream.

// DialPrivate implements channel.PrivateDialer.
func (l *Loop) DialPrivate(to channel.Address, h channel.Handler, _ channel.Membership) channel.Conn {
	return l.Dial(to, h)
}

// Carry implements channel.Multiplexer.
func (c *conn) Carry(streams *mux.Set) { c.streams = streams }

// Activate implements mux.Carrier. A loop looks at every session anyway.
func (c *conn) Activate() {}

// IsPrivate implements channel.Multiplexer. Nobody asks it of a session that we have dialled.
func (c *conn) IsPrivate() bool { return false }

// KeepOpen implements channel.Multiplexer. A loop's sessions never lapse.
func (c *conn) KeepOpen(bool) {}

// Flows implements channel.Multiplexer.
func (c *conn) Flows() []udpx.Route { return nil }

// Peer implements channel.Multiplexer.
func (c *conn) Peer() channel.PeerInfo { return channel.PeerInfo{Service: c.cfg.Service} }

// LocalAddr implements channel.Multiplexer.
func (c *conn) LocalAddr() netip.Addr { return c.addr }

// IsQuiet implements channel.Multiplexer.
func (c *conn) IsQuiet(clock.Instant) bool { return false }

// Unanswered implements channel.Multiplexer.
func (c *conn) Unanswered(clock.Instant) time.Duration { return 0 }

func (c *conn) hasFrames() bool { return c.streams.HasFrames() || c.streams.HasHeld() }

// passFrames delivers one packet's worth.
func (c *conn) passFrames() {
	l := c.loop
	if l.packet == nil {
		l.packet = make([]byte, 0, wire.MaxMTU)
	}
	var sent mux.Sent
	c.streams.Admit()
	packet, _ := c.streams.Append(l.packet, &sent)
	c.streams.OnAcked(&sent, 0, 1)
	err := l.frames.Parse(packet)
	if err == nil {
		err = c.streams.Receive(&l.frames)
	}
	if err != nil {
		panic("rxd: the endpoint's own streams broke the protocol with " + err.Error())
	}
}
