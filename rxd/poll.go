package rxd

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/libfabric"
	"github.com/udpfab/udpfab/rxd/internal/loop"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

// poller is the Endpoint as its engine sees it.
type poller struct{ *Endpoint }

// maxSkips bounds how long arriving packets hold off the timers. They come
// first because the ack that a timer waits for may be next in the link.
const maxSkips = 4

// Poll implements progress.Poller.
func (e poller) Poll(now clock.Instant) bool {
	n, err := e.link.RecvBurst(e.link.packets[:])
	if err != nil {
		e.cfg.Logger.Error("rxd: link failed", "local", e.local, "err", err)
		e.stop(fmt.Errorf("rxd: link failed: %w", err))
		return true
	}
	busy := n > 0
	if busy {
		now = e.engine.Now()
		for i := range n {
			e.wire.Receive(now, &e.link.packets[i])
		}
		if n > 1 || e.link.packets[0].Segment > 0 {
			now = e.engine.Now() // that took long enough to show in a round trip
		}
	}
	if e.inbox.pending.Load() {
		e.drainInbox(now)
		busy = true
	}
	e.skipped++
	if n == 0 || e.skipped > maxSkips {
		e.skipped = 0
		busy = e.wire.Expire(now) || busy
	}
	if now >= e.inbound.holds.deadline() {
		e.reviewHolds(now)
		busy = true
	}
	busy = e.transmit(now, false) || busy
	if busy {
		e.publish()
	}
	return busy
}

// Arm implements progress.Poller.
func (e poller) Arm(now clock.Instant, parker *progress.Parker) clock.Instant {
	if e.transmit(now, parker != nil) {
		e.publish()
	}
	if e.inbox.pending.Load() || e.link.Arm((*udpx.Waker)(parker)) {
		return now
	}
	return e.deadline()
}

// Due implements progress.Poller.
func (e poller) Due() clock.Instant {
	if e.dirty || e.link.unsent {
		return 0
	}
	return e.deadline()
}

func (e *Endpoint) deadline() clock.Instant {
	if e.loop.HasWork() {
		return 0
	}
	return min(e.wire.Deadline(), e.inbound.holds.deadline())
}

// transmit sends what the channels have, and reports whether there was anything.
func (e *Endpoint) transmit(now clock.Instant, parking bool) (busy bool) {
	if busy = e.loop.Run(); busy {
		// With a stale time, acks would understate how long they were held,
		// and the peer would take the difference for a queue in the network.
		now = e.engine.Now()
	}
	e.dirty = false
	busy = e.wire.Transmit(now, parking) || busy
	e.memory.lockRegion(nil)
	if l := &e.link; l.unsent {
		l.flush()
		e.wire.Flushed(e.engine.Now())
		for _, f := range l.failures {
			e.wire.Failed(f)
		}
		l.failures = slices.Delete(l.failures, 0, len(l.failures))
	}
	return busy
}

// callTime reads the clock once in a call or a poll, which ends with publish.
func (e *Endpoint) callTime() clock.Instant {
	if e.calledAt == 0 {
		e.calledAt = e.engine.Now()
	}
	return e.calledAt
}

// unlock ends a call that may have made work, and sends it.
func (e *Endpoint) unlock() {
	if e.dirty && e.phase != closed {
		e.transmit(e.callTime(), false)
		e.unlockLater()
		return
	}
	e.publish()
	e.engine.Unlock()
}

// unlockLater ends a call and leaves its work to the next poll.
func (e *Endpoint) unlockLater() {
	e.publish()
	e.engine.UnlockChanged()
}

// unlockBatched is unlock for a blocking call, whose sends may share packets and
// a system call with those of other goroutines, or with its own next ones.
func (e *Endpoint) unlockBatched() {
	switch {
	case !e.dirty || e.phase == closed:
		e.unlock()
	case e.engine.Batches(e.callTime()):
		e.publish()
		e.engine.UnlockBatched()
	default:
		if e.transmit(e.callTime(), false) {
			e.engine.Sent(e.engine.Now())
		}
		e.unlockLater()
	}
}

func (e *Endpoint) openChannels(cfg channel.Config, opts native.Options) (err error) {
	e.loop = loop.New(cfg, channel.Address{AddrPort: e.local, Context: e.context})
	needsSource := e.cfg.Wire != Native && e.local.Addr().IsUnspecified()
	if !e.simulated && (e.local.Addr().Is6() || needsSource) {
		// The poll may run on any thread, so the namespace is noted now.
		e.peers.zones = &hostnet.Zones{Network: hostnet.Current()}
		if needsSource {
			cfg.Source = e.peers.zones.Network.Source
		}
	}
	if e.cfg.Wire == Native {
		e.wire = native.New(cfg, opts)
	} else {
		e.wire, err = libfabric.New(cfg)
	}
	return err
}

func (e *Endpoint) closeChannels(now clock.Instant, err error) {
	e.loop.Close(err)
	if e.wire != nil {
		e.wire.Close(now, err)
	}
	if e.peers.zones != nil {
		e.peers.zones.Network.Close()
	}
}

// A link is the datagram endpoint below, as a channel sees it.
type link struct {
	*udpx.Endpoint
	opened   udpx.Link // by the driver
	packets  [64]udpx.Packet
	unsent   bool // something is committed, and not yet flushed in full
	failures []udpx.Failure
	onFail   func(udpx.Failure)
}

// A keepingDriver remembers the link that it has opened, which udpx does not give out.
type keepingDriver struct {
	udpx.Driver
	opened udpx.Link
}

func (d *keepingDriver) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	d.opened, err = d.Driver.Open(cfg)
	return d.opened, err
}

// Reserve returns nil only if a flush does not make room.
func (l *link) Reserve(r *udpx.Route, size int) []byte {
	b := l.Endpoint.Reserve(r, size)
	if b == nil {
		l.flush()
		b = l.Endpoint.Reserve(r, size)
	}
	l.unsent = l.unsent || b != nil
	return b
}

func (l *link) flush() { l.unsent = l.Flush(l.onFail) }

// hasFamilyOf reports whether the link can send to addresses of ip's family.
func (l *link) hasFamilyOf(ip netip.Addr) bool {
	local := l.LocalAddr().Addr()
	return local.Is4() == ip.Is4() || !local.Is4() && local.IsUnspecified() || len(l.Info().Rails) > 0
}
