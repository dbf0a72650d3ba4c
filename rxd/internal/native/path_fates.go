package native

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// This file passes on what loss recovery finds: to the streams, the MTU search,
// the keys, congestion control and liveness.

// handleAck settles the packets that an ack names. It reached this host at the given time.
func (p *path) handleAck(ack *wire.Ack, arrived clock.Instant) {
	c := p.conn
	now := c.ch.now
	report := p.sent.OnAck(now, arrived, ack, p.onAcked, p.onLate)
	if report.RoundTrip > 0 {
		c.ch.Stats.Counts.RoundTrips.Add(report.RoundTrip)
	}
	if report.Newest {
		p.setPeerWindow(ack.Window)
	}
	if report.NewMarks > 0 {
		c.count(func(t *traffic) { t.ECNMarks += report.NewMarks })
		cut := p.cc.OnECN(now, p.conditions(), unit.PacketNumber(ack.Ranges[0].Hi-1))
		p.countCut(cut)
	}
	if report.Bytes > 0 {
		p.search.OnAck()
		c.liveness.onAcked(now, c.paths.anyInFlight())
		p.cc.OnAck(now, p.conditions(), report.Bytes, p.sent.AckedTo)
	}
	p.detectLoss()
}

func (p *path) onAcked(s sentPackets) {
	c := p.conn
	p.mtu.onAck(s.Record)
	if s.Kind == recovery.Data {
		p.lostInARow = 0
	}
	if c.keys != nil {
		c.keys.onAck(s.Ranges.keyEpoch)
	}
	if probed := s.Probed(); probed > 0 {
		c.count(func(t *traffic) { t.NeedlessRetransmits += uint64(probed) })
	}
	c.out.onAcked(s)
}

func (p *path) onLate(number unit.PacketNumber, kind recovery.Kind) {
	p.cc.OnLatePacket(number)
	if kind == recovery.Data {
		p.conn.count(func(t *traffic) { t.NeedlessRetransmits++ })
	}
}

// detectLoss gives up the overtaken packets whose time has run out.
func (p *path) detectLoss() {
	c := p.conn
	now := c.ch.now
	for s, ok := p.sent.NextLost(now); ok; s, ok = p.sent.NextLost(now) {
		number := s.Number()
		explained := p.mtu.onLoss(now, s.Record, p.sent.RTT.Smoothed)
		if explained {
			p.cc.OnLossExplained()
		}
		if s.Kind != recovery.MTUProbe {
			cut := p.cc.OnLoss(now, p.conditions(), number)
			p.countCut(cut)
		}
		// A path that answers pings and drops all data builds no queue, so nothing else would slow us down.
		p.lostInARow = min(p.lostInARow+1, blackHoleLosses)
		if p.isBlackHole() {
			p.cc.OnBlackHole(p.conditions(), now.Add(c.ch.maxBackoff()/8))
		}
		p.onLost(s)
		// Another copy may have delivered its data. Then nothing more is
		// sent, and no ack would ever stop the timeout.
		if p.sent.InFlight == 0 {
			c.liveness.onAcked(now, c.paths.anyInFlight())
		}
	}
}

// blackHoleLosses is far more than chance loses in a row.
const blackHoleLosses = 256

func (p *path) isBlackHole() bool {
	return p.lostInARow == blackHoleLosses && p.mtu.size == wire.MinMTU
}

func (p *path) onLost(s sentPackets) {
	if s.Probed() == 0 {
		p.conn.out.resend(s)
	}
	p.conn.streams.Release(&s.Ranges.streams)
	p.conn.Activate()
}

func (p *path) countCut(cut bool) {
	if cut {
		p.conn.count(func(t *traffic) { t.CongestionEvents++ })
	}
}

// handleProbeTimeout answers a silence. At first it leaves the window alone,
// since the peer may only be pausing; the probe's ack will show what was lost.
func (p *path) handleProbeTimeout() {
	c := p.conn
	p.sent.OnTimeout()
	if p.sent.Timeouts == 1 {
		p.silentSince = c.ch.now
		p.onSilence()
	}
	if p.sent.InOutage() {
		p.cc.OnTimeout(p.conditions())
		p.retryLostSource()
	}
	if c.isInUse() && p.isSuspect() {
		c.paths.pingOthers(p)
	}
	if p.isSuspect() && c.paths.canSpare(p) {
		p.failOver()
		return
	}
	c.count(func(t *traffic) { t.Probes++ })
	p.ping = true
	s, hasData := p.sent.StartProbe(c.ch.now)
	if hasData {
		c.out.resend(s)
	}
	if p.sent.IsLastDataProbe(c.ch.now) {
		p.mtu.fallBack() // The size may be why none of the others got through.
	}
}

// failOver hands the path's data to the others, and takes it out of use until it answers.
func (p *path) failOver() {
	for s, ok := p.sent.NextAbandoned(); ok; s, ok = p.sent.NextAbandoned() {
		// Paths may hand too large a packet to each other for ever, so this counts
		// against its size: once, since the route may well be dead instead.
		p.mtu.suspectSize(s.Record, p.conn.ch.now.Sub(s.SentAt))
		p.onLost(s)
	}
	p.mtu.probing = 0
	p.ping, p.resumeAt = false, 0
	p.acks.Postpone()
	p.takeDown()
	p.conn.paths.best().ping = true
}
