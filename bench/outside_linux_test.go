package main

import (
	"cmp"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
)

// TestCongestionControl asks plain sockets at both ends. One of the two algorithms is not the system's.
func TestCongestionControl(t *testing.T) {
	for name, network := range map[string]network{"pair": nil, "one host": oneHost, "router": shortPath, "rails": cutRail, "spines": fourSpines} {
		for _, k := range []transport{onTCP, onBBR} {
			t.Run(name+"/"+k.name, func(t *testing.T) {
				trial := trial{TB: t, benchCase: benchCase{network: network}, contender: contender{transport: k}}
				trial.connect()
				var l net.Listener
				var dialed net.Conn
				trial.server.Do(func() { l = must(net.Listen("tcp", netip.AddrPortFrom(trial.addrOf(trial.server), 0).String())) })
				defer l.Close()
				trial.client.Do(func() { dialed = must(net.Dial("tcp", l.Addr().String())) })
				for _, conn := range []net.Conn{dialed, must(l.Accept())} {
					defer conn.Close()
					withDescriptor(conn, func(fd int) {
						got, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
						if want := cmp.Or(k.congestionControl, "cubic"); got != want {
							t.Errorf("%v uses %q (%v), want %s", conn.LocalAddr(), got, err, want)
						}
					})
				}
			})
		}
	}
}
