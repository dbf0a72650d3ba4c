package model

import (
	"errors"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// The faults in this file give no operation the right to fail.

func (w *world) randomFaults() sim.Faults {
	f := sim.Faults{
		Delay:     w.delay,
		Loss:      pick(w, 0, 0, 0.01, 0.05, 0.15, 0.3),
		Duplicate: pick(w, 0, 0, 0.02, 0.2),
		Reorder:   pick(w, 0, 0, 0.02, 0.3), ReorderDelay: w.between(w.delay, w.timeout/100),
		Jitter: pick(w, 0, 0, w.delay),
	}
	if w.chance(0.25) {
		f.Limit = sim.Limit{
			Rate: pick(w, 2e8, 1e9, 1e10), Queue: pick(w, 20<<10, 128<<10),
			MarkAbove: pick(w, 0, 10<<10), Police: w.chance(0.2),
		}
	}
	return f
}

// during calls heal after d. The run does not finish before that.
func (w *world) during(d time.Duration, heal func()) {
	w.faults++
	w.net.After(d, func() {
		w.faults--
		heal()
	})
}

func (w *world) while() time.Duration { return w.between(w.delay, 3*w.timeout) }

func (w *world) changePath(n *node) {
	peer, rail := w.other(n), w.rand.IntN(len(n.addrs))
	f := w.net.Path(n.addrs[rail], peer.addrs[rail])
	mtu, trains := f.MTU, f.DropTrains
	*f = w.randomFaults()
	f.MTU, f.DropTrains, f.Delay = mtu, trains, pick(w, w.delay, w.between(w.delay, w.timeout/400))
	w.logf("to %v on rail %d: %+v", peer, rail, *f)
}

// changeMTU changes that of n's interface, which it can see, or of a path, which
// swallows larger packets without a word.
func (w *world) changeMTU(n *node) {
	mtu := pick(w, 1280, 1400, 1500, 4000, 9000)
	// Under heavy loss, finding an MTU below the base size can outlast the shortest timeout.
	if n.addrs[0].Is4() && w.chance(0.4) && w.timeout >= 2*time.Second {
		mtu = pick(w, 576, 1124)
	}
	if w.chance(0.3) {
		n.host.MTU = mtu
	} else {
		w.net.Path(n.addrs[0], w.other(n).addrs[0]).MTU = mtu
	}
}

func (w *world) failTrains(n *node) {
	f := w.net.Path(n.addrs[0], w.other(n).addrs[0])
	f.DropTrains = true
	w.during(w.while(), func() { f.DropTrains = false })
}

// killRail cuts the second rail in one direction. Sessions open on the first.
func (w *world) killRail(n *node) {
	if w.rails {
		f := w.net.Path(n.addrs[1], w.other(n).addrs[1])
		f.Loss = 1
		w.during(w.while(), func() { f.Loss = w.net.Faults.Loss })
	}
}

// A route is one direction of a flow.
type route struct{ from, to netip.AddrPort }

// killRoute drops one flow, as a broken switch would. Other ports take other routes.
func (w *world) killRoute(n *node) {
	if w.deadRoute == (route{}) && !w.rails && w.timeout >= 2*time.Second && w.delay < time.Millisecond {
		w.deadRoute = w.latest[n.index]
		w.logf("dead route: %v", w.deadRoute)
		if peer := w.nodeAt(w.deadRoute.to.Addr()); peer != nil && (n.nat || peer.nat) {
			w.outage(n, peer, 3*w.timeout, false) // Only the side behind a NAT can find a new way.
		}
		w.during(w.while(), func() { w.deadRoute = route{} })
	}
}

func (w *world) neglectQueue(n *node) {
	p := n.process
	p.neglected = true
	w.during(w.while(), func() { p.neglected = false })
}

// removeAddress takes a peer out of n's vector, and puts it back later.
func (w *world) removeAddress(n *node) {
	p, peer := n.process, w.other(n)
	h := n.handles[peer.index]
	if peer.nat || h == av.Any {
		return
	}
	w.must(n.ep.AV().Remove(h))
	if _, err := n.ep.Post(rxd.Op{Kind: rxd.OpSend, Peer: h}); !errors.Is(err, av.ErrUnknown) {
		w.failf("a send to a removed address got %v", err)
	}
	n.handles[peer.index], n.removed[peer.index] = av.Any, true
	w.during(w.between(w.delay, w.timeout), func() {
		if n.process != p {
			return
		}
		w.insert(n, peer)
		// The peer has been a stranger meanwhile. If the session of its messages
		// has ended, the new handle need not name them.
		for _, m := range n.inbound {
			if m.node == peer && w.sessionMayHaveEnded(m) {
				m.mayBeUnnamed = true
			}
		}
	})
}

// idle lets sessions grow old enough to be checked before use, or to lapse.
func (w *world) idle(*node) {
	w.run(time.Duration(w.rand.Float64() * 14 * float64(w.timeout)))
}
