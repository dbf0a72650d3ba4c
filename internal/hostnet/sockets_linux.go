package hostnet

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// SetSendBuffer sizes a socket's send buffer. Without CAP_NET_ADMIN, net.core.wmem_max limits it.
func SetSendBuffer(fd, bytes int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bytes) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, bytes)
	}
}

// CountUDPSockets counts the sockets in the calling thread's namespace that stand
// in the way of binding addr. An unset IP is the wildcard of both families.
// Without /proc it finds none.
func CountUDPSockets(addr netip.AddrPort) (listening, connected int) {
	const localColumn, stateColumn, established = 1, 3, "01"
	port := fmt.Sprintf(":%04X", addr.Port())
	for _, table := range []string{"udp", "udp6"} {
		text, _ := os.ReadFile("/proc/thread-self/net/" + table) // A kernel without IPv6 has no udp6.
		for line := range strings.Lines(string(text)) {
			columns := strings.Fields(line)
			if len(columns) <= stateColumn {
				continue
			}
			ip, samePort := strings.CutSuffix(columns[localColumn], port)
			switch {
			case !samePort || !overlap(parseProcAddr(ip), addr.Addr().WithZone("")):
			case columns[stateColumn] == established:
				connected++
			default:
				listening++
			}
		}
	}
	return listening, connected
}

// parseProcAddr reads an address that was printed as 32-bit words in the host's byte order.
func parseProcAddr(text string) netip.Addr {
	b, _ := hex.DecodeString(text)
	for i := 0; i+4 <= len(b); i += 4 {
		native.PutUint32(b[i:], binary.BigEndian.Uint32(b[i:]))
	}
	ip, _ := netip.AddrFromSlice(b)
	return ip.Unmap()
}

// overlap reports whether sockets at two addresses could be offered the same datagram.
func overlap(a, b netip.Addr) bool { return covers(a, b) || covers(b, a) }

func covers(a, b netip.Addr) bool {
	return a == b || !a.IsValid() || a.IsUnspecified() && (a.Is6() || b.Is4())
}
