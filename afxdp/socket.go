package afxdp

import (
	"net/netip"

	"github.com/udpfab/udpfab/udpx"
)

// A socket is the kernel's link, with the optional methods that embedding a
// udpx.Link would hide.
type socket struct{ udpx.Link }

// Unwrap implements udpx.Wrapper. Spare ports and ICMP errors go through the kernel.
func (s socket) Unwrap() udpx.Link { return s.Link }

func (s socket) JoinGroup(group netip.Addr, iface string) error {
	if m, ok := s.Link.(udpx.Multicaster); ok {
		return m.JoinGroup(group, iface)
	}
	return errNoMulticast
}

func (s socket) LeaveGroup(group netip.Addr, iface string) error {
	if m, ok := s.Link.(udpx.Multicaster); ok {
		return m.LeaveGroup(group, iface)
	}
	return errNoMulticast
}

var errNoMulticast = unsupported("afxdp: the socket link has no multicast")

// A fallback is a socket that says why it is not an AF_XDP link.
type fallback struct {
	socket
	reason string
}

func (f *fallback) Info() udpx.LinkInfo {
	info := f.socket.Info()
	info.Fallback = joinReasons(f.reason, info.Fallback)
	return info
}

func joinReasons(a, b string) string {
	if a == "" || b == "" {
		return a + b
	}
	return a + "; " + b
}
