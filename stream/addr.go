package stream

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"sync"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
)

// A client's connections all come from one UDP port, but programs tell connections
// apart by their addresses. So the side that accepts gives each a number, which no
// other from that host has in this process, and both sides show that as its port.

// A label is the number of a connection from a host. The zero value is none.
type label struct {
	host   netip.Addr
	number uint64
}

const portCount = wire.LabelPorts

// labelledAddr returns the address that a number stands for. A host can have more
// connections than there are ports, and the further ones differ in their zone.
func labelledAddr(host netip.Addr, number uint64) *net.TCPAddr {
	index := max(number, 1) - 1
	addr := net.TCPAddrFromAddrPort(netip.AddrPortFrom(host, wire.LabelPort(number)))
	if round := index / portCount; round > 0 {
		addr.Zone += "_" + strconv.FormatUint(round, 10)
	}
	return addr
}

var labels labelTable

type labelTable struct {
	mu     sync.Mutex
	byHost container.Map[netip.Addr, *hostLabels]
}

// hostLabels hands out every port once before it reuses any, so that a program
// has time to forget a connection that it has closed.
type hostLabels struct {
	start, issued uint64
	live          int
	freed         container.Ring[uint64]
}

func (t *labelTable) take(host netip.Addr) label {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.byHost.Get(host)
	if h == nil {
		h = &hostLabels{start: rand.Uint64N(portCount)}
		t.byHost.Set(host, h)
	}
	h.live++
	if h.issued >= portCount && h.freed.Len() > 0 {
		number := *h.freed.At(0)
		h.freed.Pop()
		return label{host, number}
	}
	index := h.issued/portCount*portCount + (h.start+h.issued)%portCount
	h.issued++
	return label{host, index + 1}
}

func (t *labelTable) free(l label) {
	if l.number == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.byHost.Get(l.host)
	h.live--
	if h.live == 0 {
		t.byHost.Delete(l.host)
	} else if l.number <= portCount {
		*h.freed.Push() = l.number
	}
}
