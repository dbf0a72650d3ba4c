package udpx

import (
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

const (
	sendSlots = 64
	// stickyAfter is how many trains in a row must have other ECN bits than
	// the socket before it takes them on, which saves a control message each.
	stickyAfter = 16
	// gsoRetryTime is how long a route that has changed may go without GSO.
	gsoRetryTime = 10 * time.Second
)

// A sender has the arguments of sendmmsg.
type sender struct {
	single   bool // a sandbox refuses sendmmsg
	retries  int  // of the send that is failing
	ecn      ECN  // the socket's own
	otherECN int  // messages in a row that differed from it

	// noGSO has the hosts whose route takes datagrams and refuses trains, as one
	// through IPsec does. Trains to them are split, and all others stay whole.
	noGSO    hostnet.Cache[netip.Addr, struct{}]
	whyNoGSO string // describes the latest

	msgs     [sendSlots]mmsghdr
	iovecs   [sendSlots]unix.Iovec
	names    [sendSlots]sockaddr
	controls [sendSlots]control
}

func (l *socketLink) Flush(failed func(Failure)) bool {
	for l.pending() {
		if l.tx.otherECN >= stickyAfter {
			l.adoptECN(l.trains[l.head].ecn)
		}
		n, err := l.gather()
		if n == 0 {
			l.fail(err, failed)
			continue
		}
		var errno unix.Errno
		gathered := n
		if first := &l.tx.msgs[0].hdr; n == 1 && first.Controllen == 0 {
			errno = sendto(l.fd, first)
		} else {
			n, errno = transfer(unix.SYS_SENDMSG, unix.SYS_SENDMMSG, l.fd, l.tx.msgs[:n])
		}
		switch errno {
		case 0:
			l.stats.TxCalls++
			for i := range n {
				if t := &l.trains[l.head]; t.refused != nil {
					l.blameGSO(t)
				}
				l.sent(int(l.tx.iovecs[i].Len))
			}
			l.tx.retries = 0
			if n < gathered { // The call has swallowed the failure that announces an ICMP error.
				l.readErrors(l.fd)
			}
		case unix.EAGAIN:
			return true
		case unix.EINTR:
		default:
			innocent := gathered > 1 && isRefusal(errno) && l.dropRefusedBatches() || l.spoiledSend(errno)
			if !innocent {
				l.refuse(errno, failed)
			}
		}
	}
	return false
}

// whole reports whether t goes to the kernel in one piece.
func (l *socketLink) whole(t *queuedTrain) bool {
	return len(t.data) <= t.size || l.info.GSO && !t.split
}

// gather describes the front of the queue in l.tx.msgs and returns how many it
// filled. It stops at a train that cannot be sent, and says why.
func (l *socketLink) gather() (n int, err error) {
	l.gate.beginBatch()
	for i := l.head; i < len(l.trains) && !l.gate.needsLook(); i++ {
		t := &l.trains[i]
		t.admitted = t.admitted || l.gate.admit(t.route.Peer.Addr(), len(t.data))
		if !t.admitted {
			return n, errUnresolved
		}
		_, noGSO := l.tx.noGSO.Get(t.route.Peer.Addr())
		t.split = t.split || noGSO
		step := t.size
		if l.whole(t) {
			step = len(t.data)
		}
		for rest, first := t.data, true; first || len(rest) > 0; first = false {
			if n == sendSlots || n == 1 && l.tx.single {
				return n, nil
			}
			k := min(step, len(rest))
			if err := l.describe(n, t, rest[:k]); err != nil {
				return n, err
			}
			rest, n = rest[k:], n+1
		}
	}
	return n, nil
}

// describe makes message i send data, which is all or part of t.
func (l *socketLink) describe(i int, t *queuedTrain, data []byte) error {
	s, peer := &l.tx, t.route.Peer.Addr()
	if !peer.IsValid() {
		return unix.EDESTADDRREQ
	}
	// A dual-stack socket takes an IPv4 address as it is.
	nameSize, err := s.names[i].set(t.route.Peer, l.v6 && peer.Is6(), &l.zones)
	if err != nil {
		return err
	}
	c, size := &s.controls[i], 0
	var b []byte
	local := t.route.Local
	if l.kept != nil && l.wildcard && !local.IsValid() {
		local, err = l.kept.source(t.route.Peer)
		if err != nil {
			return err
		}
	}
	if l.wildcard && local.IsValid() {
		bytes := local.As16()
		if local.Is4() {
			b, size = c.put(size, unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
			copy(b[4:8], bytes[12:])
		} else {
			index, err := l.zones.index(local.Zone())
			if err != nil {
				return err
			}
			b, size = c.put(size, unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
			copy(b, bytes[:])
			native.PutUint32(b[16:], index)
		}
	}
	if t.ecn == s.ecn {
		s.otherECN = 0
	} else {
		s.otherECN++
		if peer.Is4() {
			b, size = c.put(size, unix.SOL_IP, unix.IP_TOS, 4)
		} else {
			b, size = c.put(size, unix.SOL_IPV6, unix.IPV6_TCLASS, 4)
		}
		native.PutUint32(b, uint32(trafficClass(l.cfg.DSCP, t.ecn)))
	}
	if len(data) > t.size {
		b, size = c.put(size, unix.SOL_UDP, unix.UDP_SEGMENT, 2)
		native.PutUint16(b, uint16(t.size))
	}
	setIovec(&s.iovecs[i], data)
	h := &s.msgs[i].hdr
	h.Name, h.Namelen, h.Iov, h.Iovlen, h.Control = &s.names[i][0], nameSize, &s.iovecs[i], 1, &c.bytes[0]
	h.SetControllen(size)
	return nil
}

func (l *socketLink) adoptECN(ecn ECN) {
	l.tx.otherECN = 0
	if setTrafficClass(uintptr(l.fd), l.v6, trafficClass(l.cfg.DSCP, ecn)) == nil {
		l.tx.ecn = ecn
	}
}

// refuse deals with the kernel's refusal of the oldest train.
//
// EIO means that the route cannot do GSO. EINVAL may mean that too, or a
// segment over the MTU (EMSGSIZE in newer kernels), or a bad address. Sending
// the datagrams one by one tells which, and loses none that could have left.
func (l *socketLink) refuse(errno unix.Errno, failed func(Failure)) {
	t := &l.trains[l.head]
	offloaded := len(t.data) > t.size && l.whole(t)
	if offloaded && (errno == unix.EIO || errno == unix.EINVAL || errno == unix.EMSGSIZE) {
		t.split, t.refused = true, errno
		return
	}
	if errno == unix.EMSGSIZE {
		l.payloads.Forget(t.route.Peer.Addr())
	}
	l.fail(errno, failed)
}

// blameGSO is called when part of a refused train has left on its own. Unless
// it left in fragments, its route cannot do GSO.
func (l *socketLink) blameGSO(t *queuedTrain) {
	host := t.route.Peer.Addr()
	if t.size <= l.routePayload(t.route.Peer) {
		l.tx.noGSO.Put(host, struct{}{}, gsoRetryTime)
		l.tx.whyNoGSO = fmt.Sprintf("no GSO to %v, whose route refused a train but took its datagrams: %v", host, t.refused)
	}
	t.refused = nil
}
