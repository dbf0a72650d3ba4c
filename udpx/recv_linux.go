package udpx

import (
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/frame"
)

const (
	recvSlots = 32
	recvSlot  = 1 << 16
	// recvStride staggers the slots, or small datagrams would share cache sets.
	recvStride = recvSlot + 128
	// recvBudget is about how many bytes one call takes: few enough to be in
	// the cache still when the caller copies them.
	recvBudget = 256 << 10
)

// A receiver has the arguments of recvmmsg.
type receiver struct {
	// batch is how many to ask for next. After an empty poll it is 1, since
	// looking for a second datagram would only delay the first.
	batch    int
	single   bool // a sandbox refuses recvmmsg
	largest  int  // of recent packets, fading
	memory   []byte
	msgs     [recvSlots]mmsghdr
	iovecs   [recvSlots]unix.Iovec
	names    [recvSlots]sockaddr
	controls [recvSlots]control
}

func (r *receiver) init(memory []byte) {
	r.memory, r.batch = memory, 1
	for i := range r.msgs {
		setIovec(&r.iovecs[i], r.slot(i))
		r.msgs[i].hdr = unix.Msghdr{Name: &r.names[i][0], Iov: &r.iovecs[i], Iovlen: 1, Control: &r.controls[i].bytes[0]}
		r.reset(i)
	}
}

func (r *receiver) slot(i int) []byte { return r.memory[i*recvStride:][:recvSlot] }

// reset restores the lengths that the kernel overwrites.
func (r *receiver) reset(i int) {
	r.msgs[i].hdr.Namelen = uint32(len(r.names[i]))
	r.msgs[i].hdr.SetControllen(len(r.controls[i].bytes))
}

func (l *socketLink) Recv(pkts []Packet) (int, error) {
	if l.fd < 0 {
		return 0, net.ErrClosed
	}
	if len(pkts) == 0 {
		return 0, nil
	}
	r := &l.rx
	n, errno := l.receive(l.fd, pkts[:min(r.batch, len(pkts))], 0)
	// What the link's own socket has is older than what the kept flows have.
	if l.kept != nil && errno == unix.EAGAIN {
		n = l.recvKept(pkts)
	}
	if n == 0 {
		return 0, l.recvFailure(errno)
	}
	r.batch = recvSlots
	if r.largest > recvBudget/recvSlots {
		r.batch = min(r.batch, recvBudget/r.largest)
	}
	return n, nil
}

// recvFailure returns an error only if errno means that the link is broken.
func (l *socketLink) recvFailure(errno unix.Errno) error {
	switch errno {
	case unix.EAGAIN, unix.EINTR, unix.ENOMEM, unix.ENOBUFS:
		l.rx.batch = 1
		return nil
	}
	if l.icmp != nil && mayBeICMP(errno) { // The call failed only to announce an ICMP error.
		l.readErrors(l.fd)
		return nil
	}
	return os.NewSyscallError("recvmmsg", errno)
}

// receive fills pkts[first:] from fd, through the slots of the same numbers.
func (l *socketLink) receive(fd int, pkts []Packet, first int) (int, unix.Errno) {
	r := &l.rx
	msgs := r.msgs[first:len(pkts)]
	if r.single {
		msgs = msgs[:1]
	}
	n, errno := transfer(unix.SYS_RECVMSG, unix.SYS_RECVMMSG, fd, msgs)
	if errno != 0 {
		if len(msgs) > 1 && errno != unix.EAGAIN && isRefusal(errno) && l.dropRefusedBatches() {
			return l.receive(fd, pkts, first)
		}
		return 0, errno
	}
	now := time.Now().UnixNano()
	r.largest -= r.largest / 8
	for i := first; i < first+n; i++ {
		p, size := &pkts[i], int(r.msgs[i].len)
		*p = Packet{Route: Route{Peer: r.names[i].get(&l.zones)}, Data: r.slot(i)[:size:size]}
		if !l.wildcard {
			p.Route.Local = l.info.LocalAddr.Addr()
		}
		l.parse(p, &r.controls[i], int(r.msgs[i].hdr.Controllen), now)
		r.reset(i)
		r.largest = max(r.largest, size)
		l.stats.RxPackets += frame.Datagrams(size, p.Segment)
		l.stats.RxBytes += uint64(size)
	}
	l.stats.RxCalls++
	return n, 0
}

// parse fills in what the first size bytes of c say about p.
func (l *socketLink) parse(p *Packet, c *control, size int, now int64) {
	for at := 0; at+unix.SizeofCmsghdr <= size; {
		level, kind, data, next := c.at(at)
		at = next
		switch {
		case level == unix.SOL_SOCKET && kind == unix.SCM_TIMESTAMPNS:
			p.Age = time.Duration(max(now-timespecNanos(data), 0))
		case level == unix.SOL_IP && kind == unix.IP_TOS:
			p.ECN = ECN(data[0]) & CE
		case level == unix.SOL_IPV6 && kind == unix.IPV6_TCLASS:
			p.ECN = ECN(native.Uint32(data)) & CE
		case level == unix.SOL_UDP && kind == unix.UDP_GRO:
			p.Segment = int(native.Uint32(data))
		case level == unix.SOL_IP && kind == unix.IP_PKTINFO:
			// ipi_spec_dst, which can be a source even after a broadcast.
			p.Route.Local = netip.AddrFrom4([4]byte(data[4:]))
		case level == unix.SOL_IPV6 && kind == unix.IPV6_PKTINFO && p.Route.Peer.Addr().Is6():
			p.Route.Local = netip.AddrFrom16([16]byte(data))
			if p.Route.Local.IsLinkLocalUnicast() {
				p.Route.Local = p.Route.Local.WithZone(l.zones.name(native.Uint32(data[16:])))
			}
		}
	}
	if p.Route.Local.IsMulticast() {
		p.Route.Local = netip.Addr{}
	}
}
