package udpx

import (
	"net/netip"
	"testing"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A deadSubnet is a kernel whose neighbours never answer, apart from those in alive.
type deadSubnet struct {
	alive     map[netip.Addr]bool
	table     map[netip.Addr]hostnet.Resolution
	charged   int
	questions int
}

func (k *deadSubnet) held() int      { return k.charged }
func (k *deadSubnet) tableSize() int { return 1024 }

func (k *deadSubnet) lookup(peer netip.Addr) hostnet.Resolution {
	k.questions++
	if state, ok := k.table[peer]; ok {
		return state
	}
	return hostnet.Unresolved
}

func (k *deadSubnet) solicit(peer netip.Addr) {
	k.table[peer] = hostnet.Resolving
	if k.alive[peer] {
		k.table[peer] = hostnet.Resolved
	}
}

// send passes one train through g, and reports whether it reached the kernel.
func (k *deadSubnet) send(g *neighbourGate, peer netip.Addr, size int) bool {
	g.beginBatch()
	if !g.admit(peer, size) {
		return false
	}
	k.solicit(peer)
	if !k.alive[peer] {
		k.charged += size + packetOverhead
	}
	return true
}

func host(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}) }

// A real table is shared with the whole machine, so no test may fill one.
func TestGateLeavesRoomInBufferAndTable(t *testing.T) {
	const dead = 2000
	live, late := host(dead), host(dead+1)
	for _, buffer := range []int{2 * 208 << 10, 2 * defaultSocketBuffer} {
		for _, size := range []int{128, 32 << 10} {
			k := &deadSubnet{alive: map[netip.Addr]bool{live: true, late: true}, table: map[netip.Addr]hostnet.Resolution{}}
			g := &neighbourGate{kernel: k, buffer: buffer}
			for i := range 10 * dead {
				if !k.send(g, live, size) {
					t.Fatalf("buffer %d, size %d: the live host was refused after %d trains", buffer, size, i)
				}
				k.send(g, host(i%dead), size)
			}
			if k.charged >= buffer/2 || len(k.table) > k.tableSize()*3/4 {
				t.Errorf("buffer %d, size %d: dead hosts hold %d bytes and %d entries", buffer, size, k.charged, len(k.table))
			}
			clear(k.table) // The kernel gives up on them.
			if !k.send(g, late, size) {
				t.Errorf("buffer %d, size %d: a new host that answers was refused", buffer, size)
			}
		}
	}
}

func TestGateAsksNothingWhileTheSocketDrains(t *testing.T) {
	k := &deadSubnet{}
	g := &neighbourGate{kernel: k, buffer: 2 * 208 << 10}
	for i := range 5000 {
		g.beginBatch()
		if !g.admit(host(i), 64<<10) || k.questions > 0 {
			t.Fatalf("train %d was refused, or cost %d questions", i, k.questions)
		}
	}
}
