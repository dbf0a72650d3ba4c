package xsk

import (
	"bytes"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// No emulated NIC takes a request for a checksum. In copy mode the kernel reads
// the same request, and carries it out itself for a device without offload. The
// peer's kernel then drops the datagram unless the result is right.
func TestChecksumOffload(t *testing.T) {
	testnet.NeedRoot(t)
	p := testnet.NewPair(t, testnet.Config{MTU: 9000, NoTxChecksum: true})
	var (
		pool *Pool
		port *Port
		peer *net.UDPConn
		err  error
	)
	p.A.Do(func() {
		pool, err = Open(Config{
			Ifindex: p.A.Index, Queues: 1, TxQueues: 1, Rings: []int{64}, Chunk: 4096,
			MultiBuffer: true, ChecksumOffload: true,
		})
		if err == nil {
			t.Cleanup(pool.Close)
			port, err = pool.Take()
		}
	})
	if err != nil || !port.OffloadsChecksum() {
		testnet.Skip(t, "needs Linux 6.11, for transmit metadata (opening gave error %v)", err)
	}
	p.B.Do(func() { peer, err = net.ListenUDP("udp", &net.UDPAddr{Port: 7000}) })
	if err != nil {
		t.Fatal(err)
	}
	defer peer.Close()
	_ = peer.SetDeadline(time.Now().Add(time.Minute))

	buf := make([]byte, 9000)
	for _, ends := range [][2]netip.Addr{{p.A.IPv4, p.B.IPv4}, {p.A.IPv6, p.B.IPv6}} {
		headers := frame.NewTemplate(frame.Flow{Src: netip.AddrPortFrom(ends[0], 1), Dst: netip.AddrPortFrom(ends[1], 7000)})
		headers.SetMACs([6]byte(p.A.MAC), [6]byte(p.B.MAC))
		for _, size := range []int{1, 100, 1401, 8900} {
			payload := linktest.Pattern(size, size)
			port.Queue(headers.Headers([]byte("ignored"), 0, 0, true), []byte("ignored"), false)
			port.Queue(headers.Headers(payload, 0, 0, true), payload, true)
			if errno := port.Send(); errno != 0 {
				t.Fatal(errno)
			}
			if n, err := peer.Read(buf); err != nil || !bytes.Equal(buf[:n], payload) {
				t.Fatalf("sent %d bytes to %v; got %d, and error %v", size, ends[1], n, err)
			}
		}
	}
	s := make(map[string]uint64)
	port.AddStats(s)
	if s["tx_checksum_offload"] != 8 || s["xdp_tx_invalid_descs"] != 0 {
		t.Errorf("Stats = %+v, want 8 valid requests", s)
	}
}
