package fiwire

import (
	"encoding/binary"
	"net/netip"
)

// An endpoint's name is a Linux socket address.
const (
	familyInet, nameLen4  = 2, 16
	familyInet6, nameLen6 = 10, 28
)

// AppendName appends the name by which libfabric knows an endpoint at a. A zone
// means nothing to another host, and is left out.
func AppendName(b []byte, a netip.AddrPort) []byte {
	if ip := a.Addr().Unmap(); ip.Is4() {
		v := ip.As4()
		b = binary.BigEndian.AppendUint16(le.AppendUint16(b, familyInet), a.Port())
		return le.AppendUint64(append(b, v[:]...), 0)
	}
	v := a.Addr().As16()
	b = binary.BigEndian.AppendUint16(le.AppendUint16(b, familyInet6), a.Port())
	return le.AppendUint32(append(le.AppendUint32(b, 0), v[:]...), 0)
}

// ParseName reads the name at the start of b. Like libfabric, it refuses the
// wildcard address and port 0.
func ParseName(b []byte) (netip.AddrPort, error) {
	if len(b) < nameLen4 {
		return netip.AddrPort{}, ErrShort
	}
	var ip netip.Addr
	switch family := le.Uint16(b); {
	case family == familyInet && le.Uint64(b[8:]) == 0:
		ip = netip.AddrFrom4([4]byte(b[4:]))
	case family == familyInet6 && len(b) < nameLen6:
		return netip.AddrPort{}, ErrShort
	case family == familyInet6:
		ip = netip.AddrFrom16([16]byte(b[8:])).Unmap()
	}
	port := binary.BigEndian.Uint16(b[2:])
	if !ip.IsValid() || ip.IsUnspecified() || port == 0 {
		return netip.AddrPort{}, ErrMalformed
	}
	return netip.AddrPortFrom(ip, port), nil
}
