package afxdp

import "github.com/udpfab/udpfab/udpx"

// A kernelLink is what udpx.Sockets opens.
type kernelLink interface {
	udpx.Link
	udpx.Multicaster
}

// A socket is the kernel's link, as part of one of ours.
type socket struct{ kernelLink }

// Unwrap implements udpx.Wrapper. Spare ports and ICMP errors go through the kernel.
func (s socket) Unwrap() udpx.Link { return s.kernelLink }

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
