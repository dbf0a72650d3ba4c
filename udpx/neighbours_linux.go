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
	link    *socketLink
	iface   string
	network *hostnet.Network
	table   *hostnet.Neighbours
	size    int
}

// discardPort is where a datagram goes that is sent only to start a resolution (RFC 863).
const discardPort = 9

func (l *socketLink) openGate(iface string) {
	l.neighbours = socketNeighbours{link: l, iface: iface, network: hostnet.Current()}
	buffer, _ := unix.GetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	l.gate = neighbourGate{kernel: &l.neighbours, buffer: cmp.Or(buffer, defaultSocketBuffer)}
}

func (n *socketNeighbours) held() int {
	bytes, _ := unix.IoctlGetUint32(n.link.fd, unix.SIOCOUTQ) // Zero leaves the gate open.
	return int(bytes)
}

func (n *socketNeighbours) lookup(peer netip.Addr) hostnet.Resolution {
	if n.table == nil {
		n.table, _ = n.network.Neighbours()
	}
	iface, err := n.link.zones.index(cmp.Or(peer.Zone(), n.iface))
	if err != nil || n.table == nil || !peer.IsValid() {
		return hostnet.Resolved
	}
	return n.table.Lookup(peer, n.link.info.LocalAddr.Addr(), iface)
}

// mtuBeforeICMP is [hostnet.Neighbours.MTUBeforeICMP] for the link's route to peer.
// Every link asks it, but seldom, so it keeps no routing socket open.
func (n *socketNeighbours) mtuBeforeICMP(peer netip.Addr) int {
	table, err := n.network.Neighbours()
	if err != nil {
		return 0
	}
	defer table.Close()
	iface, _ := n.link.zones.index(cmp.Or(peer.Zone(), n.iface)) // The caller has connected to peer.
	return table.MTUBeforeICMP(peer, n.link.info.LocalAddr.Addr(), iface)
}

// solicit sends an empty datagram from a socket of its own, and closes that. If
// it fails, the next train for the peer tries again.
func (n *socketNeighbours) solicit(peer netip.Addr) {
	var to unix.Sockaddr
	if peer.Is4() {
		to = &unix.SockaddrInet4{Addr: peer.As4(), Port: discardPort}
	} else {
		zone, _ := n.link.zones.index(peer.Zone())
		to = &unix.SockaddrInet6{Addr: peer.As16(), Port: discardPort, ZoneId: zone}
	}
	_ = n.network.Do(func() error {
		fd, err := newSocket(peer.Is6(), n.iface)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return unix.Sendto(fd, nil, 0, to)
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
	if n.network != nil {
		n.network.Close()
	}
	n.table, n.network = nil, nil
}
