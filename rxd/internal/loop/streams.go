package loop

import (
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
)

// A stream's id says who opened it, as seen by the sender of the frame. So a set
// that is given its own frames holds both ends of each stream.

// Carry implements channel.StreamCarrier.
func (c *conn) Carry(streams *mux.Set) { c.streams = streams }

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
