package stream

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// An opening in rxd waits for a peer that starts late, whereas a dial must fail
// at once. So a dial that has no answer asks the peer's host, through a connected
// socket, to which the kernel reports a closed port.

// probeInterval is the time between two probes.
const probeInterval = 100 * time.Millisecond

// probeDelay returns how long a dial waits before the first. Hosts send only a few
// ICMP errors a second, and rxd's repeats of a new opening soon use them up.
func probeDelay(trunkUsed bool) time.Duration {
	if trunkUsed {
		return probeInterval
	}
	return 2 * time.Millisecond
}

// probe refuses the trunk's dials if the peer's port turns out to be closed.
// Anyone can forge that news, so it leaves open connections alone.
func (k *trunk) probe() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.probing {
		return
	}
	k.probing = true
	for k.dials > 0 {
		k.mu.Unlock()
		closed := k.transport.host.portClosed(k.remoteAddr)
		k.mu.Lock()
		if closed {
			for _, c := range k.conns {
				c.answerDial(errPortClosed)
			}
		}
	}
	k.probing = false
}

// A host makes sockets in the network namespace of a transport, whichever thread asks.
type host struct {
	mu      sync.Mutex
	network *hostnet.Network // nil once closed
}

// connect returns a socket that is connected to addr. It sends nothing.
func (h *host) connect(addr *net.UDPAddr) (conn *net.UDPConn, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.network == nil {
		return nil, net.ErrClosed
	}
	err = h.network.Do(func() (err error) {
		conn, err = net.DialUDP("udp", nil, addr)
		return err
	})
	return conn, err
}

func (h *host) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.network.Close()
	h.network = nil
}

// portClosed sends an empty datagram, and reports whether it was refused. If not,
// it takes probeInterval.
func (h *host) portClosed(addr *net.UDPAddr) bool {
	until := time.Now().Add(probeInterval)
	conn, err := h.connect(addr)
	if err == nil {
		defer conn.Close()
		_ = conn.SetDeadline(until)
		_, err = conn.Write(nil)
	}
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return true
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		time.Sleep(time.Until(until))
	}
	return false
}

// sourceFor returns the transport's address as a peer is likely to see it.
func (t *Transport) sourceFor(peer netip.AddrPort) netip.AddrPort {
	local := t.endpoint.LocalAddr()
	if !local.Addr().IsUnspecified() {
		return local
	}
	conn, err := t.host.connect(net.UDPAddrFromAddrPort(peer))
	if err != nil {
		return local
	}
	defer conn.Close()
	return netip.AddrPortFrom(conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), local.Port())
}
