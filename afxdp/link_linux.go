package afxdp

import (
	"fmt"
	"hash/maphash"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/udpx"
)

// retryInterval is how long a link sleeps when it waits for the device, since
// no descriptor signals a transmit completion.
const retryInterval = 200 * time.Microsecond

// A link is an endpoint's ports on the NICs of a device, and the kernel socket
// beside them.
type link struct {
	socket   udpx.Link
	dev      *device
	legs     []leg // in the order of dev.nics
	bound    binding
	fallback string
	closed   bool

	waker atomic.Pointer[udpx.Waker] // of the last Arm, until it is woken
	retry *time.Timer

	paths pathCache
	rx    recvState
	tx    sendState

	stats udpx.LinkStats // of frames alone
	final udpx.LinkStats // of everything, once the link is closed
}

// A leg is a link's part of one NIC. Only a link on a bond has several.
type leg struct {
	nic  *nic
	port *xsk.Port

	lastFrame clock.Instant // when one last arrived
	queued    bool          // frames wait for Flush
	unsent    bool          // the kernel had not taken all frames at the last look
}

func newLink(dev *device, sock udpx.Link, bound binding, common frame.Flow) *link {
	l := &link{socket: sock, dev: dev, bound: bound}
	l.paths = pathCache{
		watcher: dev.watcher, bound: bound, common: common,
		maxPacket: longestFrame, seed: maphash.MakeSeed(), all: make(map[pathKey]*path),
	}
	l.tx = sendState{train: make([]byte, maxTrain), round: 1, id: uint16(rand.Uint32()), socketTrains: sock.Info().GSO}
	for _, n := range dev.nics {
		// Like the XDP program, this leaves room for a VLAN tag in any case.
		l.paths.maxPacket = min(l.paths.maxPacket, n.layout.MaxFrame-frame.EthernetLen-frame.TagLen)
		// In copy mode each frame costs the kernel as much as a whole train through the
		// socket does. Zero-copy is beaten only by a device that splits trains.
		l.tx.socketTrains = l.tx.socketTrains && (!n.layout.ZeroCopy || n.info.UDPSegmentation)
	}
	l.retry = time.AfterFunc(time.Hour, l.wake)
	l.retry.Stop()
	return l
}

// broken returns the error that has ended the link, if any.
func (l *link) broken() error {
	if l.closed {
		return net.ErrClosed
	}
	if state := l.dev.watcher.State(); state.Err != nil {
		return fmt.Errorf("afxdp: interface %q: %w", state.Name, state.Err)
	}
	return nil
}

func (l *link) Arm(w *udpx.Waker) (ready bool) {
	l.waker.Store(w)   // before the state is read, so that no change falls between
	l.rx.socketDue = 0 // a wake-up does not say whether it was for the socket
	if l.broken() != nil || l.armSend() {
		return true
	}
	for i := range l.legs {
		port := l.legs[i].port
		if port.Readable() {
			return true
		}
		if port.Arm(w.Watch) {
			l.retry.Reset(retryInterval)
		}
	}
	return l.socket.Arm(w)
}

// wake may be called from any goroutine.
func (l *link) wake() { l.waker.Swap(nil).Wake() }

// Unwrap implements udpx.Wrapper. Multicast, spare ports and ICMP errors go through the kernel.
func (l *link) Unwrap() udpx.Link { return l.socket }

// Vacate hides the socket's, which must not vacate alone.
func (l *link) Vacate([]udpx.Route) (func(udpx.Route), error) {
	return nil, unsupported("the XDP program would keep new flows from the successor")
}

func (l *link) Info() udpx.LinkInfo {
	info := l.socket.Info()
	info.Name = linkName(l.dev.nics[0].layout.ZeroCopy)
	reasons := []string{l.fallback, l.whyIdle()}
	for _, n := range l.dev.nics {
		reasons = append(reasons, n.shortfalls()...)
	}
	reasons = slices.DeleteFunc(append(reasons, info.Fallback), func(r string) bool { return r == "" })
	info.Fallback = strings.Join(reasons, "; ")
	info.GSO, info.GRO = info.GSO && l.tx.socketTrains, false
	info.SlowSparePorts = true
	// A peer's datagrams all wait in one ring, or else in the socket.
	length := frame.EthernetLen + min(l.dev.nics[0].info.MTU, l.paths.maxPacket)
	for i := range l.legs {
		if ring := l.legs[i].port.Capacity(length) * (length - frame.MaxHeaders); ring < info.RecvBuffer {
			info.RecvBuffer, info.RecvBufferAsked = ring, ring
		}
	}
	return info
}

// whyIdle says why XDP carries nothing, if that is so.
func (l *link) whyIdle() string {
	switch state := l.dev.watcher.State(); {
	case state.Err != nil:
	case !l.bound.hasAddress(state.Addrs):
		return fmt.Sprintf("XDP is idle on %s: %v", state.Name, errNoAddress)
	case l.dev.watcher.UnderIPsec():
		return fmt.Sprintf("XDP is idle on %s: %v", state.Name, errIPsec)
	case state.Up && len(state.Active) == 0:
		return fmt.Sprintf("XDP is idle on %s: it no longer uses %s", state.Name, nicNames(l.dev.iface.NICs))
	}
	return ""
}

func (l *link) Stats() udpx.LinkStats {
	if l.closed {
		s := l.final
		s.Extra = maps.Clone(s.Extra)
		return s
	}
	s := l.socket.Stats()
	extra := map[string]uint64{
		"rx_socket_packets": s.RxPackets,
		"rx_bad_checksum":   l.rx.badChecksum,
		"rx_bad_frame":      l.rx.badFrame,
		"tx_socket_packets": s.TxPackets,
		"tx_bulk_packets":   l.tx.trainPackets,
	}
	for i := range l.legs {
		s.TxCalls += l.legs[i].port.AddStats(extra)
	}
	s.RxDropped += extra["xdp_rx_dropped"] + extra["xdp_rx_ring_full"]
	s.Extra = extra
	observe.Add(&s, l.stats)
	return s
}

func (l *link) Close() error {
	if l.closed {
		return l.socket.Close()
	}
	l.linger()
	l.final = l.Stats()
	l.closed, l.rx.lender = true, nil
	l.retry.Stop()
	registry.Lock()
	l.dev.remove(l)
	registry.Unlock()
	// The socket closes last. Otherwise another could bind the UDP port while
	// its datagrams are still steered here.
	return l.socket.Close()
}
