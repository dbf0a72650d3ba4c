package udpx_test

import (
	"net"
	"runtime"
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/udpx"
)

// socketKinds are the ways in which the socket link can work.
var socketKinds = map[string]udpx.Sockets{
	"default":   {},
	"noOffload": {NoGSO: true, NoGRO: true},
	"noGRO":     {NoGRO: true},
	"portable":  {Portable: true},
}

func needIPv6(t *testing.T) {
	t.Helper()
	conn, err := net.ListenPacket("udp6", "[::1]:0")
	if err != nil {
		t.Skipf("no IPv6 loopback: %v", err)
	}
	conn.Close()
}

func TestConformance(t *testing.T) {
	for name, driver := range socketKinds {
		for family, ip := range map[string]string{"IPv4": "127.0.0.1", "IPv6": "::1"} {
			t.Run(name+"/"+family, func(t *testing.T) {
				if family == "IPv6" {
					needIPv6(t)
				}
				linktest.Run(t, func(t *testing.T) linktest.Pair {
					return linktest.Pair{
						A:     linktest.Open(t, driver, linktest.On(ip)),
						B:     linktest.Open(t, driver, linktest.On(ip)),
						NoECN: driver.Portable || runtime.GOOS != "linux",
					}
				})
			})
		}
	}
}

func TestTrainsFitOldKernels(t *testing.T) {
	l := linktest.Open(t, udpx.Sockets{}, linktest.On("127.0.0.1"))
	for size := 1; size < 1500; size++ {
		if room := l.Reserve(new(linktest.To(l)), size); len(room) == 0 || len(room)+48 > 64*size {
			t.Fatalf("with its headers a train of %d bytes exceeds 64 segments of %d", len(room), size)
		}
	}
}
