package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// keptFlows are the flows of a link that has vacated its port.
//
// Each is received on a connected socket, which the kernel prefers to a listening
// one. These have SO_REUSEPORT, so only the same user can bind beside them. The
// link's own socket is connected too, to an address that never sends. It so stops
// listening, and yet keeps what is queued on it, and goes on sending for all flows.
type keptFlows struct {
	byPeer  map[netip.AddrPort][]keptFlow
	sockets hostnet.PollSet
	dropped uint32 // by the sockets that have closed
}

type keptFlow struct {
	named netip.Addr // the Route.Local that Vacate was given, which may be unset
	local netip.Addr
	fd    int
}

var errNotKept = fmt.Errorf("the link has vacated its port, and keeps no flow to that peer: %w", unix.EADDRNOTAVAIL)

func (l *socketLink) Vacate(flows []Route) (release func(Route), err error) {
	switch {
	case l.fd < 0:
		return nil, net.ErrClosed
	case l.kept != nil:
		return nil, errors.New("the link has vacated its port already")
	case l.cfg.ReuseAddr:
		return nil, fmt.Errorf("Sockets.ReuseAddr lets anyone bind the port: %w", errors.ErrUnsupported)
	}
	k := &keptFlows{byPeer: make(map[netip.AddrPort][]keptFlow)}
	err = l.cfg.host.Do(func() error { return l.openFlows(k, flows) })
	if err == nil {
		err = l.connectFlows(k)
	}
	if err == nil {
		err = l.stopListening(k)
	}
	if err != nil {
		k.close()
		_ = sharePort(l.fd, l.cfg.Contexts > 1) // If it fails now, it never changed.
		return nil, err
	}
	l.kept = k
	return k.release, nil
}

// openFlows makes every socket before any is bound, so that running out of
// descriptors loses no datagram.
func (l *socketLink) openFlows(k *keptFlows, flows []Route) error {
	for _, r := range flows {
		if r.Port != 0 || k.find(r) >= 0 {
			continue
		}
		if !r.Peer.IsValid() || r.Peer.Port() == 0 {
			return fmt.Errorf("a flow has the peer %v: %w", r.Peer, unix.EDESTADDRREQ)
		}
		fd, err := newSocket(l.v6, l.cfg.Interface)
		if err != nil {
			return err
		}
		k.byPeer[r.Peer] = append(k.byPeer[r.Peer], keptFlow{named: r.Local, fd: fd})
		for _, o := range l.recvOptions {
			_ = unix.SetsockoptInt(fd, o.level, o.name, o.value) // The link's own socket took it.
		}
		if err := cmp.Or(sharePort(fd, true), k.sockets.Add(fd, 0)); err != nil {
			return err
		}
	}
	return nil
}

// connectFlows moves the flows to their sockets. Between its bind and its connect
// a socket may catch the datagrams of others, which Recv returns all the same.
func (l *socketLink) connectFlows(k *keptFlows) error {
	if err := sharePort(l.fd, true); err != nil {
		return err
	}
	own := l.info.LocalAddr
	for peer, flows := range k.byPeer {
		for i := range flows {
			f, local := &flows[i], own
			if l.wildcard && f.named.IsValid() {
				local = netip.AddrPortFrom(f.named, own.Port())
			}
			err := os.NewSyscallError("bind", l.callWith(unix.SYS_BIND, f.fd, local))
			if err == nil {
				err = os.NewSyscallError("connect", l.callWith(unix.SYS_CONNECT, f.fd, peer))
			}
			if err != nil {
				return fmt.Errorf("keep the flow between %v and %v: %w", local, peer, err)
			}
			f.local = l.boundAddr(f.fd).Addr()
		}
	}
	return nil
}

// stopListening connects the link's own socket to the discard port of this host.
// Loopback may be down, and then any address of ours will do.
func (l *socketLink) stopListening(k *keptFlows) error {
	connect := func(ip netip.Addr) error {
		return os.NewSyscallError("connect", l.callWith(unix.SYS_CONNECT, l.fd, netip.AddrPortFrom(ip, discardPort)))
	}
	if !l.wildcard {
		return connect(l.info.LocalAddr.Addr())
	}
	err := connect(netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	for _, flows := range k.byPeer {
		// A link-local address would confine the socket to its interface.
		if local := flows[0].local; err != nil && local.Zone() == "" {
			err = connect(local)
		}
	}
	return err
}

func (k *keptFlows) release(r Route) {
	if i := k.find(r); i >= 0 && r.Port == 0 {
		k.closeSocket(k.byPeer[r.Peer][i].fd)
		k.byPeer[r.Peer] = slices.Delete(k.byPeer[r.Peer], i, i+1)
	}
}

// find returns the index of a flow among those of its peer, or -1.
func (k *keptFlows) find(r Route) int {
	return slices.IndexFunc(k.byPeer[r.Peer], func(f keptFlow) bool { return f.named == r.Local })
}

// source returns the address to send from when a route names none. The system
// would choose the one at which the link's own socket is connected.
func (k *keptFlows) source(peer netip.AddrPort) (netip.Addr, error) {
	flows := k.byPeer[peer]
	if len(flows) == 0 {
		return netip.Addr{}, errNotKept
	}
	return flows[max(k.find(Route{Peer: peer}), 0)].local, nil
}

// recvKept reads the flows that are ready, with an equal share of pkts for each.
func (l *socketLink) recvKept(pkts []Packet) (n int) {
	room := min(len(pkts), recvSlots)
	ready := l.kept.sockets.Ready(room)
	for i, event := range ready {
		fd := int(event.Fd)
		if event.Events&unix.EPOLLERR != 0 {
			l.readErrors(fd)
		}
		// A connected socket fails a call to announce an ICMP error, and works again after.
		got, _ := l.receive(fd, pkts[:n+(room-n)/(len(ready)-i)], n)
		n += got
	}
	return n
}

// each calls f with the socket of every flow. A nil k has none.
func (k *keptFlows) each(f func(fd int)) {
	if k == nil {
		return
	}
	for _, flows := range k.byPeer {
		for _, flow := range flows {
			f(flow.fd)
		}
	}
}

func (k *keptFlows) closeSocket(fd int) {
	k.dropped += socketDrops(fd)
	k.sockets.Remove(fd)
	_ = unix.Close(fd)
}

func (k *keptFlows) close() {
	k.each(k.closeSocket)
	k.sockets.Close()
	k.byPeer = nil
}
