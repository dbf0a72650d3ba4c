package sim

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/udpx"
)

// The limits are those of a Linux socket.
const (
	maxDatagram       = 65507
	maxSegments       = 64
	maxTrains         = 256 // between two flushes
	defaultRecvBuffer = 4 << 20
)

// A link is a simulated socket. Its event is its endpoint's next poll. An idle
// one holds no buffers.
type link struct {
	event
	host  *Host
	cfg   udpx.LinkConfig
	bound netip.Addr // unset: every address
	port  uint16

	closed  bool
	overdue bool          // its poll fell due while the host was paused
	polled  clock.Instant // when step last ran

	step func() clock.Instant // nil without an attached endpoint

	report     func(udpx.ICMPError, []byte)
	complaints []func() // the calls of report that wait for the next Recv

	inbox        container.Ring[*packet]
	lent, outbox []*packet
	waiting      int // bytes in inbox
	reserved     *packet
	stats        udpx.LinkStats
}

func (l *link) listensOn(a netip.Addr) bool { return !l.bound.IsValid() || l.bound == a }

func (l *link) hasRails() bool { return l.host.Rails && !l.bound.IsValid() }

// wakeAt makes sure that the link's event comes no later than t.
func (l *link) wakeAt(t clock.Instant) {
	if !l.closed && t != clock.Never && (!l.place.Queued() || t < l.host.net.events.Key(&l.place)) {
		l.host.net.schedule(&l.event, t)
	}
}

// wake polls once an instant at most. A condition that calls its endpoint, and so
// wakes it after each poll, would otherwise stop the clock.
func (l *link) wake() {
	if l.polled == l.host.net.now {
		l.wakeAt(l.host.net.now.Add(tick))
	} else {
		l.wakeAt(l.host.net.now)
	}
}

// fire polls the endpoint.
func (l *link) fire(n *Network) (visible bool) {
	h := l.host
	if h.paused {
		l.overdue = true
		return true
	}
	if l.step != nil {
		l.polled = n.now
		next := l.step()
		if next <= n.now {
			next = n.now.Add(tick)
		}
		l.wakeAt(next)
	}
	if len(l.outbox) > 0 && h.stalled > n.now {
		l.wakeAt(h.stalled)
	}
	return true
}

// accept queues an arriving packet, if there is room.
func (l *link) accept(p *packet) bool {
	if l.inbox.Len() > 0 && l.waiting+cost(p) > l.host.recvBuffer() {
		l.stats.RxDropped++
		return false
	}
	p.arrived = l.host.net.now
	l.waiting += cost(p)
	*l.inbox.Push() = p
	if l.step != nil {
		l.wakeAt(p.arrived)
	}
	return true
}

// cost is what a datagram takes of the receive buffer. Even an empty one counts.
func cost(p *packet) int { return max(len(p.Data), 64) }

func (l *link) Recv(pkts []udpx.Packet) (int, error) {
	if l.closed {
		return 0, net.ErrClosed
	}
	l.unreserve()
	l.lent = freeAll(l.lent)
	for _, complain := range l.complaints {
		complain()
	}
	l.complaints = nil
	n := 0
	for ; n < len(pkts) && l.inbox.Len() > 0; n++ {
		first := *l.inbox.At(0)
		pkt := udpx.Packet{
			Route: udpx.Route{Peer: first.From, Local: first.To.Addr(), Port: first.spare},
			Age:   l.host.net.now.Sub(first.arrived),
		}
		if !l.host.NoECN {
			pkt.ECN = first.ECN
		}
		if l.hasRails() {
			pkt.Route.Rail = uint8(slices.Index(l.host.addrs, pkt.Route.Local))
		}
		whole := first
		if count, size := l.run(); count == 1 {
			l.take()
		} else {
			pkt.Segment = len(first.Data)
			whole = newPacket(size)
			for rest := whole.Data; count > 0; count-- {
				p := l.take()
				rest = rest[copy(rest, p.Data):]
				p.free()
			}
		}
		l.lent = append(l.lent, whole)
		pkt.Data = whole.Data
		pkts[n] = pkt
	}
	if n > 0 {
		l.stats.RxCalls++
	}
	return n, nil
}

// run measures the datagrams at the front of the inbox that GRO would join.
func (l *link) run() (count, size int) {
	first := *l.inbox.At(0)
	segment := len(first.Data)
	count, size = 1, segment
	if first.train.id == 0 || l.host.NoOffload {
		return count, size
	}
	for size == count*segment && count < min(l.inbox.Len(), maxSegments) {
		p := *l.inbox.At(count)
		if p.train.id != first.train.id || p.ECN != first.ECN || p.From != first.From || p.To != first.To ||
			len(p.Data) == 0 || len(p.Data) > segment || size+len(p.Data) > maxDatagram {
			break
		}
		count, size = count+1, size+len(p.Data)
	}
	return count, size
}

func (l *link) take() *packet {
	p := *l.inbox.At(0)
	l.inbox.Pop()
	l.waiting -= cost(p)
	l.stats.RxPackets++
	l.stats.RxBytes += uint64(len(p.Data))
	return p
}

func (l *link) Reserve(r *udpx.Route, size int) []byte {
	l.unreserve()
	if l.closed || len(l.outbox) >= maxTrains {
		return nil
	}
	count := min(maxSegments, maxDatagram/size)
	if l.host.NoOffload || size > l.MaxPayload(*r) {
		count = 1
	}
	p := newPacket(count * size)
	p.route, p.segment = *r, size
	l.reserved = p
	return p.Data
}

func (l *link) unreserve() {
	if p := l.reserved; p != nil {
		p.Data, l.reserved = nil, nil // most of it was never touched, and needs no wiping
		p.free()
	}
}

func (l *link) Commit(t udpx.Train) {
	p := l.reserved
	p.Data, p.ECN, p.token = p.Data[:t.Len], t.ECN, t.Token
	l.reserved = nil
	l.outbox = append(l.outbox, p)
}

func (l *link) Flush(failed func(udpx.Failure)) (pending bool) {
	l.unreserve()
	if len(l.outbox) == 0 {
		return false
	}
	if l.host.stalled > l.host.net.now {
		l.wakeAt(l.host.stalled)
		return true
	}
	l.stats.TxCalls++
	for _, p := range l.outbox {
		count := max(1, (len(p.Data)+p.segment-1)/p.segment)
		if err := l.transmit(p, count); err != nil {
			l.stats.TxErrors += uint64(count)
			failed(udpx.Failure{Route: p.route, Token: p.token, Err: fmt.Errorf("sim: send to %v: %w", p.route.Peer, err)})
		} else {
			l.stats.TxPackets += uint64(count)
			l.stats.TxBytes += uint64(len(p.Data))
		}
	}
	l.outbox = freeAll(l.outbox)
	return false
}

// transmit sends a train of count datagrams.
func (l *link) transmit(p *packet, count int) error {
	h, r := l.host, p.route
	from, err := l.source(r)
	if err != nil {
		return err
	}
	if l.cfg.DontFragment && min(p.segment, len(p.Data)) > l.MaxPayload(r) {
		return syscall.EMSGSIZE
	}
	if h.SendError != nil {
		if err := h.SendError(r, count); err != nil {
			return err
		}
	}
	var t train
	if count > 1 {
		h.net.lastTrain++
		t.id = h.net.lastTrain
		copy(t.head[:], p.Data[:p.segment])
	}
	port := l.port
	if h.spares[r.Port] == l {
		port = r.Port
	}
	d := Datagram{From: netip.AddrPortFrom(from, h.publicPort(port, r.Peer)), To: r.Peer, ECN: p.ECN}
	for i := range count {
		end := min((i+1)*p.segment, len(p.Data))
		d.Data = p.Data[i*p.segment : end : end]
		h.net.send(h, d, t)
	}
	return nil
}

// source chooses the address that a train leaves from.
func (l *link) source(r udpx.Route) (netip.Addr, error) {
	addrs := l.host.addrs
	from := cmp.Or(r.Local, l.bound)
	switch {
	case !r.Peer.IsValid() || r.Peer.Port() == 0:
		return from, syscall.EINVAL
	case from.IsValid():
		if !slices.Contains(addrs, from) {
			return from, syscall.EADDRNOTAVAIL
		}
		addrs = []netip.Addr{from}
	case l.hasRails():
		if int(r.Rail) >= len(addrs) {
			return from, syscall.EINVAL
		}
		addrs = addrs[r.Rail:][:1]
	}
	for _, a := range addrs {
		if a.Is4() == r.Peer.Addr().Is4() {
			return a, nil
		}
	}
	return from, syscall.ENETUNREACH
}

// Arm has no use for a waker, since every arrival polls the attached endpoint.
func (l *link) Arm(*udpx.Waker) (ready bool) {
	l.unreserve()
	return l.inbox.Len() > 0 || len(l.complaints) > 0 || len(l.outbox) > 0 && l.host.stalled <= l.host.net.now
}

func (l *link) MaxPayload(r udpx.Route) int {
	return min(maxDatagram, cmp.Or(l.host.MTU, 1500)-wireSize(r.Peer.Addr(), 0))
}

func (l *link) Info() udpx.LinkInfo {
	h := l.host
	info := udpx.LinkInfo{
		Name:        "sim",
		MaxDatagram: maxDatagram,
		GSO:         !h.NoOffload, GRO: !h.NoOffload, ECN: !h.NoECN,
		RecvBuffer: h.recvBuffer(), RecvBufferAsked: defaultRecvBuffer,
		SlowSparePorts: h.SlowSparePorts,
	}
	local := l.bound
	if len(h.addrs) == 1 || l.hasRails() {
		local = h.Addr()
	}
	info.LocalAddr = netip.AddrPortFrom(cmp.Or(local, netip.IPv6Unspecified()), l.port)
	if l.hasRails() {
		for _, a := range h.addrs {
			info.Rails = append(info.Rails, netip.AddrPortFrom(a, l.port))
		}
	}
	return info
}

func (l *link) Stats() udpx.LinkStats { return l.stats }

// Close leaves its packets to the garbage collector, but for those lent, which it wipes.
func (l *link) Close() error {
	h := l.host
	l.closed, l.step = true, nil
	l.inbox.Reset()
	l.lent, l.outbox = freeAll(l.lent), nil
	h.net.events.Remove(&l.place)
	h.links = slices.DeleteFunc(h.links, func(o *link) bool { return o == l })
	maps.DeleteFunc(h.spares, func(_ uint16, o *link) bool { return o == l })
	return nil
}

var _ udpx.PortOpener = (*link)(nil)

// OpenPort implements udpx.PortOpener. The port's datagrams join the link's own.
func (l *link) OpenPort() (uint16, error) {
	h := l.host
	if l.closed {
		return 0, net.ErrClosed
	}
	port := h.freePort()
	if port == 0 || h.NoSparePorts {
		return 0, syscall.EMFILE
	}
	h.spares[port] = l
	return port, nil
}

// ClosePort implements udpx.PortOpener.
func (l *link) ClosePort(port uint16) {
	if l.host.spares[port] == l {
		delete(l.host.spares, port)
	}
}
