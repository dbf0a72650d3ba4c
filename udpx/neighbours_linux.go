package udpx

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// socketNeighbours is the neighbourSource of a socketLink. Few links ever have
// a question for it, so it opens its routing socket on the first.
type socketNeighbours struct {
	link  *socketLink
	table *hostnet.Neighbours
	size  int
}

// discardPort is where a datagram goes that is sent only to start a resolution (RFC 863).
const discardPort = 9

func (l *socketLink) openGate() {
	l.neighbours = socketNeighbours{link: l}
	buffer, _ := unix.GetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	l.gate = neighbourGate{kernel: &l.neighbours, buffer: cmp.Or(buffer, defaultSocketBuffer)}
}

func (n *socketNeighbours) held() int {
	bytes, _ := unix.IoctlGetUint32(n.link.fd, unix.SIOCOUTQ) // Zero leaves the gate open.
	return int(bytes)
}

func (n *socketNeighbours) lookup(peer netip.Addr) hostnet.Resolution {
	if n.table == nil {
		n.table, _ = n.link.cfg.host.Neighbours()
	}
	iface, err := n.link.zones.index(cmp.Or(peer.Zone(), n.link.cfg.Interface))
	if err != nil || n.table == nil || !peer.IsValid() {
		return hostnet.Resolved
	}
	return n.table.Lookup(peer, n.link.info.LocalAddr.Addr(), iface)
}

// mtuBeforeICMP is [hostnet.Neighbours.MTUBeforeICMP] for the link's route to peer.
// Every link asks it, but seldom, so it keeps no routing socket open.
func (n *socketNeighbours) mtuBeforeICMP(peer netip.Addr) int {
	table, err := n.link.cfg.host.Neighbours()
	if err != nil {
		return 0
	}
	defer table.Close()
	iface, _ := n.link.zones.index(cmp.Or(peer.Zone(), n.link.cfg.Interface)) // The caller has connected to peer.
	return table.MTUBeforeICMP(peer, n.link.info.LocalAddr.Addr(), iface)
}

// solicit sends an empty datagram from a socket of its own, and closes that. If
// it fails, the next train for the peer tries again.
func (n *socketNeighbours) solicit(peer netip.Addr) {
	l := n.link
	_ = l.cfg.host.Do(func() error {
		fd, err := newSocket(l.v6, l.cfg.Interface)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		if err := l.callWith(unix.SYS_CONNECT, fd, netip.AddrPortFrom(peer, discardPort)); err != nil {
			return err
		}
		return unix.Send(fd, nil, 0)
	})
}

func (n *socketNeighbours) tableSize() int {
	if n.size == 0 {
		n.size = hostnet.NeighbourLimit()
	}
	return n.size
}

func (n *socketNeighbours) close() {
	if n.table != nil {
		n.table.Close()
	}
	n.table = nil
}
