package hostnet

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Resolution says whether the kernel knows the link address of a next hop.
type Resolution uint8

const (
	// Resolved means that a datagram would not wait: the address is known, or
	// none is needed, or the kernel cannot say.
	Resolved Resolution = iota
	// Resolving means that the kernel is asking, and holds datagrams meanwhile.
	Resolving
	// Unresolved means that the next datagram will make the kernel ask.
	Unresolved
)

// Neighbours asks the kernel about the routes and the neighbour table (ARP and NDP)
// of a network. It holds a routing socket from a question until the next Close.
type Neighbours struct {
	Network *Network

	fd     int
	isOpen bool
	limit  int
	buffer [1024]byte
}

// Close frees the socket.
func (t *Neighbours) Close() {
	if t.isOpen {
		_ = unix.Close(t.fd)
	}
	t.isOpen = false
}

// Lookup reports on the next hop toward peer. The source may be unset, and the
// interface's index zero. Before Linux 5.0 every hop counts as Resolved.
func (t *Neighbours) Lookup(peer, source netip.Addr, iface uint32) Resolution {
	r := t.route(peer, source, iface, 0)
	if r.iface == 0 || !r.hop.IsValid() {
		return Resolved
	}
	state, err := t.state(r.hop, r.iface)
	if errors.Is(err, unix.ENOENT) && r.hop.Is4() {
		state, err = t.state(netip.IPv4Unspecified(), r.iface) // A point-to-point device has this one entry.
	}
	switch {
	case errors.Is(err, unix.ENOENT), err == nil && (state == unix.NUD_FAILED || state == unix.NUD_NONE):
		return Unresolved
	case state == unix.NUD_INCOMPLETE:
		return Resolving
	}
	return Resolved
}

// MTUBeforeICMP returns the MTU that the route to peer has by its own setting or
// its interface's, if an ICMP error has lowered it for now. Otherwise it returns zero.
func (t *Neighbours) MTUBeforeICMP(peer, source netip.Addr, iface uint32) int {
	now := t.route(peer, source, iface, 0)
	if now.mtu == 0 || !now.expires {
		return 0
	}
	var req unix.Ifreq
	req.SetUint32(now.iface)
	if unix.IoctlIfreq(t.fd, unix.SIOCGIFNAME, &req) != nil || unix.IoctlIfreq(t.fd, unix.SIOCGIFMTU, &req) != nil {
		return 0
	}
	widest := int(req.Uint32())
	return min(widest, cmp.Or(t.route(peer, source, iface, unix.RTM_F_FIB_MATCH).mtu, widest))
}

// A route is the zero value unless it leads to another single host.
type route struct {
	iface   uint32
	hop     netip.Addr
	mtu     int // zero: the interface's
	expires bool
}

func (t *Neighbours) route(peer, source netip.Addr, iface, flags uint32) route {
	const typeOffset, flagsOffset = 7, 8 // in struct rtmsg
	const expiresOffset = 8              // in struct rta_cacheinfo
	request := make([]byte, unix.SizeofRtMsg)
	request[0], request[1] = family(peer), byte(peer.BitLen())
	native.PutUint32(request[flagsOffset:], flags)
	request = appendAttribute(request, unix.RTA_DST, peer.AsSlice())
	if source.BitLen() == peer.BitLen() && !source.IsUnspecified() {
		request[2] = byte(source.BitLen())
		request = appendAttribute(request, unix.RTA_SRC, source.AsSlice())
	}
	if iface != 0 {
		request = appendAttribute(request, unix.RTA_OIF, native.AppendUint32(nil, iface))
	}
	answer, err := t.ask(unix.RTM_GETROUTE, request)
	if err != nil || len(answer) < unix.SizeofRtMsg || answer[typeOffset] != unix.RTN_UNICAST {
		return route{}
	}
	r := route{hop: peer}
	for kind, value := range EachAttr(answer[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_OIF:
			r.iface = native.Uint32(value)
		case unix.RTA_GATEWAY:
			r.hop, _ = netip.AddrFromSlice(value)
		case unix.RTA_VIA: // It is a gateway of the other family, after that family's number.
			r.hop, _ = netip.AddrFromSlice(value[2:])
		case unix.RTA_CACHEINFO:
			r.expires = native.Uint32(value[expiresOffset:]) != 0
		case unix.RTA_METRICS:
			r.mtu = ParseAttrs(value).Number(unix.RTAX_MTU)
		}
	}
	return r
}

// state returns the NUD state of one entry.
func (t *Neighbours) state(hop netip.Addr, iface uint32) (uint16, error) {
	const indexOffset, stateOffset = 4, 8 // in struct ndmsg
	request := make([]byte, unix.SizeofNdMsg)
	request[0] = family(hop)
	native.PutUint32(request[indexOffset:], iface)
	entry, err := t.ask(unix.RTM_GETNEIGH, appendAttribute(request, unix.NDA_DST, hop.AsSlice()))
	if err != nil {
		return 0, err
	}
	return native.Uint16(entry[stateOffset:]), nil
}

func (t *Neighbours) open() (err error) {
	t.fd, err = netlinkSocket(unix.NETLINK_ROUTE)
	t.isOpen = err == nil
	return err
}

// ask makes one request. The kernel answers it before the send returns.
func (t *Neighbours) ask(kind uint16, body []byte) ([]byte, error) {
	if !t.isOpen {
		if err := t.Network.Do(t.open); err != nil {
			return nil, err
		}
	}
	request := t.buffer[:unix.SizeofNlMsghdr]
	clear(request)
	native.PutUint32(request, uint32(len(request)+len(body)))
	native.PutUint16(request[4:], kind)
	native.PutUint16(request[6:], unix.NLM_F_REQUEST)
	if _, err := unix.Write(t.fd, append(request, body...)); err != nil {
		return nil, err
	}
	n, err := unix.Read(t.fd, t.buffer[:])
	if err != nil {
		return nil, err
	}
	answers, err := syscall.ParseNetlinkMessage(t.buffer[:n])
	if err != nil || len(answers) == 0 {
		return nil, unix.EBADMSG
	}
	if answers[0].Header.Type == unix.NLMSG_ERROR {
		return nil, unix.Errno(-int32(native.Uint32(answers[0].Data)))
	}
	return answers[0].Data, nil
}

// appendAttribute takes a value whose length is a multiple of four.
func appendAttribute(b []byte, kind uint16, value []byte) []byte {
	b = native.AppendUint16(b, uint16(unix.SizeofRtAttr+len(value)))
	return append(native.AppendUint16(b, kind), value...)
}

func family(a netip.Addr) byte {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// Limit returns how many entries the kernel's table holds, for all namespaces
// together. Only the first of those can see the setting.
func (t *Neighbours) Limit() int {
	if t.limit == 0 {
		t.limit = 1024 // the kernel's default, which stays if the file cannot be read
		text, _ := os.ReadFile("/proc/sys/net/ipv4/neigh/default/gc_thresh3")
		_, _ = fmt.Sscan(string(text), &t.limit)
	}
	return t.limit
}
