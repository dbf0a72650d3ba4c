package sim

import (
	"net"
	"net/netip"
	"syscall"

	"github.com/udpfab/udpfab/udpx"
)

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

// SparePorts returns how many spare ports the host's links have open.
func (h *Host) SparePorts() int { return len(h.spares) }

// sourcePort returns the port that a train leaves from.
func (l *link) sourcePort(r udpx.Route) uint16 {
	if l.host.spares[r.Port] == l {
		return r.Port
	}
	return l.port
}

// A flow is what a NAT remembers: a private port, and whom it has sent to.
type flow struct {
	port uint16
	peer netip.AddrPort
}

// publicPort returns what the network sees of a port that sends to a peer.
func (h *Host) publicPort(port uint16, peer netip.AddrPort) uint16 {
	if h.BehindNAT {
		h.flows[flow{port, peer}] = true
		if h.public[port] == 0 {
			h.Rebind(port)
		}
	}
	if public := h.public[port]; public != 0 {
		return public
	}
	return port
}

// privatePort undoes publicPort, and reports whether the peer can reach the port.
func (h *Host) privatePort(public uint16, peer netip.AddrPort) (uint16, bool) {
	port, translated := h.private[public]
	if !translated {
		return public, !h.BehindNAT && h.public[public] == 0
	}
	return port, !h.BehindNAT || h.flows[flow{port, peer}]
}
