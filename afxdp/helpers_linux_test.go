package afxdp

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"runtime/debug"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func TestMain(m *testing.M) {
	if os.Getenv(inGuestEnv) != "" {
		guestMain(m)
	}
	testnet.Init()
	goleak.VerifyTestMain(m)
}

// small is a driver whose rings are quick to set up and to fill. It sends even
// bulk traffic as frames.
var small = Driver{Interface: "eth0", Mode: Copy, Frames: 256, Endpoints: 2, Sockets: udpx.Sockets{NoGSO: true}}

// A variant is one way to run on a veth.
type variant struct {
	generic, ipv6 bool
	queues        int
}

func (v variant) String() string {
	return fmt.Sprintf("%s/%dq/%s", map[bool]string{false: "native", true: "generic"}[v.generic],
		v.queues, map[bool]string{false: "ipv4", true: "ipv6"}[v.ipv6])
}

func (v variant) addr(h *testnet.Host) netip.Addr {
	if v.ipv6 {
		return h.IPv6
	}
	return h.IPv4
}

func (v variant) driver() Driver {
	d := small
	d.Generic = v.generic
	return d
}

func raceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// eachVariant runs f in every combination. The race detector is slow, so it
// gets only the first and the last, which differ in everything.
func eachVariant(t *testing.T, queues []int, f func(*testing.T, variant)) {
	for _, generic := range []bool{false, true} {
		for _, q := range queues {
			for _, ipv6 := range []bool{false, true} {
				v := variant{generic, ipv6, q}
				if raceDetector() && v != (variant{queues: queues[0]}) && v != (variant{true, true, queues[len(queues)-1]}) {
					continue
				}
				t.Run(v.String(), func(t *testing.T) { f(t, v) })
			}
		}
	}
}

func newPair(t *testing.T, cfg testnet.Config) *testnet.Pair {
	testnet.NeedRoot(t)
	return testnet.NewPair(t, cfg)
}

// A host runs a function in its network namespace.
type host interface{ Do(func()) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func on(a netip.Addr) udpx.LinkConfig { return udpx.LinkConfig{Addr: netip.AddrPortFrom(a, 0)} }

func to(a netip.Addr, l udpx.Link) udpx.Route {
	return udpx.Route{Peer: netip.AddrPortFrom(a, l.Info().LocalAddr.Port())}
}

func tryOpen(t *testing.T, h host, d udpx.Driver, cfg udpx.LinkConfig) (l udpx.Link, err error) {
	h.Do(func() { l, err = d.Open(cfg) })
	if err == nil {
		t.Cleanup(func() { _ = l.Close() })
	}
	return l, err
}

func open(t *testing.T, h host, d udpx.Driver, a netip.Addr) udpx.Link {
	t.Helper()
	l, err := tryOpen(t, h, d, on(a))
	must(t, err)
	return l
}

// configure changes a host's eth0.
func configure(t *testing.T, h host, f func(netlink.Link) error) {
	t.Helper()
	configureNamed(t, h, "eth0", f)
}

func configureNamed(t *testing.T, h host, name string, f func(netlink.Link) error) {
	t.Helper()
	var err error
	h.Do(func() {
		var link netlink.Link
		link, err = netlink.LinkByName(name)
		if err == nil {
			err = f(link)
		}
	})
	must(t, err)
}

// programOn returns the id of the XDP program on a host's eth0, or zero.
func programOn(t *testing.T, h host) (id uint32) {
	t.Helper()
	configure(t, h, func(l netlink.Link) error {
		if xdp := l.Attrs().Xdp; xdp != nil {
			id = xdp.ProgId
		}
		return nil
	})
	return id
}

// framed returns how many datagrams l has sent and received by XDP.
func framed(l udpx.Link) (tx, rx uint64) {
	if _, ok := l.(*link); !ok {
		return 0, 0
	}
	s := l.Stats()
	return s.TxPackets - s.Extra["tx_socket_packets"], s.RxPackets - s.Extra["rx_socket_packets"]
}

// deliver sends one datagram, and returns it as it arrives at dst.
func deliver(t *testing.T, src, dst udpx.Link, r udpx.Route, size int) udpx.Packet {
	t.Helper()
	data := linktest.Pattern(size, size)
	linktest.Send(t, src, r, data)
	got := linktest.Recv(t, dst, 1)[0]
	if !bytes.Equal(got.Data, data) {
		t.Fatalf("sent %d bytes, got %d or different ones", size, len(got.Data))
	}
	return got
}

// settle sends along r until a datagram arrives that went by XDP at each end
// that has it, and then until nothing more arrives.
func settle(t *testing.T, src, dst udpx.Link, r udpx.Route) {
	t.Helper()
	_, srcXDP := src.(*link)
	_, dstXDP := dst.(*link)
	s, n := linktest.NewSleeper(t), byte(0)
	linktest.Until(t, "a datagram to go by XDP", func() bool {
		tx0, _ := framed(src)
		_, rx0 := framed(dst)
		n++
		linktest.Queue(src, r, []byte{n}, 1, udpx.Train{})
		linktest.Flush(t, src) // may fail until the network has settled
		for s.Arm(dst) || s.Park(20*time.Millisecond) {
			for _, got := range linktest.Poll(t, dst) {
				if bytes.Equal(got.Data, []byte{n}) {
					tx, _ := framed(src)
					_, rx := framed(dst)
					return (tx > tx0 || !srcXDP) && (rx > rx0 || !dstXDP)
				}
			}
		}
		return false
	})
	for len(linktest.Poll(t, dst)) > 0 {
	}
}

// audit fails the test if src has lost a transmit chunk, or dst a receive chunk
// on the queue that r leads to. Receive chunks are used in turn, so it sends
// until it has seen them all. They join in whole rings, as ports are first used.
func audit(t *testing.T, src, dst udpx.Link, r udpx.Route) {
	t.Helper()
	layout := dst.(*link).legs[0].nic.layout
	seen, received := make(map[uintptr]bool), 0
	linktest.Until(t, "every receive chunk", func() bool {
		linktest.Queue(src, r, make([]byte, 32*20), 20, udpx.Train{})
		linktest.Flush(t, src)
		var pkts [maxBatch]udpx.Packet
		n, err := dst.Recv(pkts[:])
		must(t, err)
		lent := make(map[uintptr]bool)
		for _, p := range pkts[:n] {
			chunk := uintptr(unsafe.Pointer(&p.Data[0])) / uintptr(layout.Chunk)
			if lent[chunk] {
				t.Fatal("a chunk was lent twice")
			}
			if len(p.Data) == 20 {
				lent[chunk], seen[chunk] = true, true
			}
		}
		received += n
		return received > 2*layout.RxChunks() && (len(seen)-layout.Spare)%layout.Rings[0] == 0
	})
	linktest.Until(t, "every transmit chunk", func() bool { return src.Stats().Extra["tx_in_flight"] == 0 })
	settle(t, src, dst, r)
}

// awaitQueue waits for a frame on l's first NIC, and returns its queue.
func awaitQueue(t *testing.T, l udpx.Link) (queue int) {
	t.Helper()
	g := &l.(*link).legs[0]
	l.(*link).rx.refill()
	linktest.Until(t, "a frame", func() bool {
		for queue = range g.nic.layout.Queues {
			if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(g.port.FD(queue)), Events: unix.POLLIN}}, 0); n == 1 {
				return true
			}
		}
		return false
	})
	return queue
}
