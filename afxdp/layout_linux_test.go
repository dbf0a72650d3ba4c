package afxdp

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/netdev"
)

// These tests describe NICs that no test machine has.

func zeroCopyNIC(driver string, queues, ring, mtu int) netdev.NIC {
	return netdev.NIC{
		Name: "eth0", Driver: driver, RxQueues: queues, TxQueues: queues, MaxQueues: queues, RxRing: ring, MTU: mtu,
		Advertised: true, Native: true, ZeroCopy: true, ZeroCopyParts: 1,
	}
}

func TestLayouts(t *testing.T) {
	for _, c := range []struct {
		name     string
		driver   Driver
		contexts int
		nic      netdev.NIC
		rings    []int
		spare    int
	}{
		{"room for all", Driver{}, 1, zeroCopyNIC("ice", 4, 2048, 1500), []int{2048, 2048, 2048, 2048}, 2112},
		{"the NIC's ring comes before deep rings", Driver{}, 1, zeroCopyNIC("ice", 16, 2048, 1500), []int{1024, 256, 256, 256}, 2112},
		{"64 queues", Driver{}, 1, zeroCopyNIC("mlx5_core", 64, 1024, 1500), []int{512, 64, 64, 64}, 280},
		{"64 queues of large chunks", Driver{}, 1, zeroCopyNIC("ixgbe", 64, 512, 1500), []int{128, 32, 32, 32}, 252},
		{"Frames lifts the limit", Driver{Frames: 1024, Endpoints: 1}, 1, zeroCopyNIC("ice", 64, 4096, 1500), []int{1024}, 4160},
		{"contexts", Driver{Endpoints: 2}, 3, zeroCopyNIC("ice", 32, 512, 1500), []int{512, 512, 512, 64}, 368},
	} {
		r := request{Driver: c.driver, bound: binding{context: xsk.Context{Count: c.contexts}}}
		if got := r.layOut(c.nic, true, defaultMemory); !slices.Equal(got.Rings, c.rings) || got.Spare != c.spare {
			t.Errorf("%s: rings of %v and %d spare, want %v and %d", c.name, got.Rings, got.Spare, c.rings, c.spare)
		}
	}
}

func TestDefaultLayoutFits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		nic := zeroCopyNIC(
			rapid.SampledFrom([]string{"ice", "ixgbe"}).Draw(t, "driver"),
			rapid.IntRange(1, 64).Draw(t, "queues"),
			rapid.IntRange(0, 8192).Draw(t, "ring"),
			rapid.SampledFrom([]int{1500, 3000, 9000}).Draw(t, "mtu"))
		nic.MultiBuffer, nic.ZeroCopyParts = true, 8
		zeroCopy := rapid.Bool().Draw(t, "zero-copy")
		got := new(request).layOut(nic, zeroCopy, defaultMemory)
		if got.Memory() >= 128<<20 || slices.Min(got.Rings) < smallestRing || zeroCopy && got.Spare < leastSpare {
			t.Fatalf("%+v locks %d MiB", got, got.Memory()>>20)
		}
		if zeroCopy && got.Spare < nic.RxRing && got.Memory()+got.Queues*got.Chunk <= defaultMemory {
			t.Fatalf("%+v leaves the NIC's ring short, with memory to spare", got)
		}
	})
}

func TestShortRingIsDeclared(t *testing.T) {
	info := zeroCopyNIC("ice", 64, 2048, 1500)
	n := nic{info: info, layout: new(request).layOut(info, true, defaultMemory)}
	if got := strings.Join(n.shortfalls(), "; "); !strings.Contains(got, "filled to 984 of 2048 entries") {
		t.Errorf("shortfall = %q", got)
	}
}

func TestDriverObstacles(t *testing.T) {
	for _, c := range []struct {
		driver   string
		mtu      int
		zeroCopy bool
		adjust   func(*netdev.NIC)
		want     string // empty if nothing is in the way
	}{
		{"ice", 9000, true, func(n *netdev.NIC) { n.MultiBuffer, n.ZeroCopyParts = true, 8 }, ""},
		{"mlx5_core", 9000, true, func(n *netdev.NIC) { n.MultiBuffer = true }, "zero-copy up to an MTU of"},
		{"mlx5_core", 9000, false, func(n *netdev.NIC) { n.MultiBuffer = true }, ""},
		{"mlx5_core", 1500, true, func(n *netdev.NIC) { n.LRO = true }, "ethtool -K eth0 lro off"},
		{"mlx5_core", 1500, false, func(n *netdev.NIC) { n.HardwareGRO = true }, "ethtool -K eth0 rx-gro-hw off"},
		{"igb", 3046, true, nil, ""},
		{"igb", 9000, false, nil, "and the MTU is 9000"},
		{"ena", 1500, false, nil, "at most half of its 8 queues in use, and 8 are"},
		{"ena", 1500, false, func(n *netdev.NIC) { n.MaxQueues = 16 }, ""},
		{"gve", 1460, true, func(n *netdev.NIC) { n.MaxQueues, n.MaxMTU = 16, 8896 }, "offers an MTU of 8896"},
		{"gve", 1460, true, func(n *netdev.NIC) { n.MaxQueues, n.MaxMTU = 16, 1460 }, ""},
		{"virtio_net", 1500, true, func(n *netdev.NIC) { n.NoPlatformDMA = true }, "VIRTIO_F_ACCESS_PLATFORM"},
		{"mana", 1500, true, func(n *netdev.NIC) { n.ZeroCopy = false }, "the mana driver has no zero-copy"},
	} {
		nic := zeroCopyNIC(c.driver, 8, 1024, c.mtu)
		if c.adjust != nil {
			c.adjust(&nic)
		}
		err := (&request{release: "7.3.0"}).checkNIC(nic, c.zeroCopy)
		if c.want != "" {
			wantError(t, err, c.want)
		} else if err != nil {
			t.Errorf("%+v: %v", nic, err)
		}
	}

	nic := zeroCopyNIC("ice", 8, 1024, 9000)
	nic.MultiBuffer = true
	wantError(t, (&request{release: "6.5.0"}).checkNIC(nic, false), "and the MTU is 9000")
}
