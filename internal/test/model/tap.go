package model

import (
	"bytes"
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
)

// A tap sees every packet. It corrupts some, and keeps some to deliver again.
type tap struct {
	corruption float64
	recorded   []sim.Datagram
	replayedAt clock.Instant
	latest     [maxNodes]route // of each node's last packet to another
	deadRoute  route
	// credit is what each spoofed address has sent, less what it has been sent.
	credit map[netip.AddrPort]int
}

const maxRecorded = 256

func (w *world) see(d *sim.Datagram) (keep bool) {
	var h wire.Header
	from, to := w.nodeAt(d.From.Addr()), w.nodeAt(d.To.Addr())
	if err := h.Parse(d.Data); err != nil || h.Len != len(d.Data) {
		w.failf("%v sent a malformed packet: %x", from, d.Data)
	}
	if w.trace != nil {
		w.logf("   %s", describe(d))
	}
	switch {
	case h.Type == wire.TypeData && h.Sealed != w.isEncrypted():
		w.failf("%v sent a packet with the wrong protection", from)
	case to == nil:
		w.credit[d.To] -= len(d.Data)
		if w.credit[d.To] < 0 {
			w.failf("guarantee 8: %v has sent %v %d bytes more than it got from there", from, d.To, -w.credit[d.To])
		}
		return false
	case w.deadRoute == route{d.From, d.To}, from.muted, len(d.Data) > pingSize && from.to[to.index].pingsOnly:
		return false
	case h.Type == wire.TypeWelcome, h.Type == wire.TypeTLS && h.Session != 0 && !from.sessions[h.Session]:
		from.sessions[h.Number], to.sessions[h.Number] = true, true
	}

	if to != from {
		w.latest[from.index] = route{d.From, d.To}
	}
	lost := false
	if h.Type != wire.TypeData || h.Number < 3 || w.chance(0.03) {
		old := sim.Datagram{From: d.From, To: d.To, Data: bytes.Clone(d.Data)}
		if len(w.recorded) < maxRecorded {
			w.recorded = append(w.recorded, old)
		} else {
			w.recorded[w.rand.IntN(maxRecorded)] = old
		}
		lost = w.chance(w.corruption) // so that its replay is its first arrival
	}
	if w.corruption > 0 && w.chance(w.corruption) {
		w.corrupt(d)
	}
	return !lost
}

// corrupt damages a packet. Without encryption it is the UDP checksum that catches
// a flipped bit, so only the kinds of damage that the protocol itself sees apply.
func (w *world) corrupt(d *sim.Datagram) {
	w.counts["corruption"]++
	switch {
	case w.isEncrypted() && w.chance(0.8):
		d.Data[w.rand.IntN(len(d.Data))] ^= 1 << w.rand.IntN(8)
	case w.chance(0.5):
		d.Data = d.Data[:w.rand.IntN(len(d.Data))]
	default:
		copy(d.Data, content(w.stamp(), len(d.Data)))
	}
}

// stretch returns some packets that were recorded one after another.
func (w *world) stretch() []sim.Datagram {
	from := w.recorded[w.rand.IntN(len(w.recorded)+1):]
	return from[:min(len(from), 1+w.rand.IntN(40))]
}

func (w *world) replay(*node) {
	gap := w.between(w.delay/10, 3*w.delay)
	delay := gap
	for _, d := range w.stretch() {
		d.Delay, delay = delay, delay+gap
		w.logf("    replay in %v: %v > %v %x", d.Delay, d.From, d.To, d.Data[:wire.HeaderLen])
		w.net.Inject(d)
	}
	w.replayedAt = max(w.replayedAt, w.now().Add(delay))
}

// spoof delivers old packets from an address that will never prove itself.
func (w *world) spoof(*node) {
	for _, d := range w.stretch() {
		ip := d.From.Addr().AsSlice()
		ip[len(ip)-1] = 200
		addr, _ := netip.AddrFromSlice(ip)
		d.From = netip.AddrPortFrom(addr, uint16(1+w.rand.IntN(3)))
		w.credit[d.From] += len(d.Data)
		w.logf("    spoof: %v > %v %x", d.From, d.To, d.Data[:wire.HeaderLen])
		w.net.Inject(d)
	}
	w.replayedAt = max(w.replayedAt, w.now())
}

// describe gives the line that rxdping decode would.
func describe(d *sim.Datagram) []byte {
	p := decode.Packet{Wire: decode.Native}
	p.Src, p.Dst, p.Len = d.From, d.To, len(d.Data)
	p.Err = p.Native.Parse(d.Data)
	return bytes.TrimPrefix(p.AppendText(nil), []byte("    0   0.000000")) // It is in no capture, and so has no number or time.
}
