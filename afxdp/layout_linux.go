package afxdp

import (
	"cmp"
	"slices"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/netdev"
)

const (
	smallChunk, largeChunk = 2048, 4096

	// linkOverhead is what the kernel adds to the MTU when it checks a frame's
	// size: the Ethernet header, two VLAN tags and the frame check.
	linkOverhead = 26

	// longestFrame bounds a multi-buffer frame. It covers every real NIC's MTU.
	longestFrame = 16 << 10

	// defaultMemory is the most that an interface locks unless Driver.Frames
	// is set, or the smallest rings do not fit.
	defaultMemory = 127 << 20

	// defaultRing rides out a pause of two milliseconds at a million datagrams
	// a second. Where memory is short, a ring shrinks down to smallestRing.
	defaultRing  = 2048
	smallestRing = 32
	// roomyRing is the size below which the first endpoint's ring matters more
	// than filling all of the NIC's.
	roomyRing = 512

	// slack is how many chunks a queue has beyond all rings, since the kernel
	// takes and returns them in batches.
	slack = 64
	// leastSpare keeps the host's own traffic flowing in zero-copy.
	leastSpare = 192
)

// usesMultiBuffer reports whether a NIC's MTU calls for frames of several
// chunks, and the kernel and the driver can provide them.
func (r *request) usesMultiBuffer(nic netdev.NIC, zeroCopy bool) bool {
	switch {
	case nic.MTU+linkOverhead <= xsk.MinPart || releaseBefore(r.release, 6, 6):
		return false
	case zeroCopy:
		return nic.ZeroCopyParts > 1
	}
	return r.Generic || nic.MultiBuffer
}

// layOut shapes a NIC's frame memory, within budget bytes if it can.
func (r *request) layOut(nic netdev.NIC, zeroCopy bool, budget int) xsk.Config {
	cfg := xsk.Config{
		Ifindex:  nic.Index,
		Queues:   nic.RxQueues,
		TxQueues: min(nic.RxQueues, nic.TxQueues),
		// A scalable endpoint counts as one, and has a port for each context.
		Rings: slices.Repeat([]int{cmp.Or(r.Frames, defaultRing)}, cmp.Or(r.Endpoints, defaultEndpoints)+r.contexts()-1),
		Spare: slack,
		Chunk: largeChunk,

		ZeroCopy:        zeroCopy,
		MultiBuffer:     r.usesMultiBuffer(nic, zeroCopy),
		ChecksumOffload: zeroCopy && nic.TxChecksum,
		Generic:         r.Generic,
		// Under a native program the other end of a veth splits its trains, so each frame is one datagram.
		TakesUnfinished: nic.Driver == "veth" && !r.Generic,
	}
	if nic.MTU+linkOverhead <= smallChunk-xsk.Headroom && (!zeroCopy || driverQuirks[nic.Driver].smallChunks) {
		cfg.Chunk = smallChunk
	}
	cfg.MaxFrame = cfg.Chunk - xsk.Headroom
	if cfg.MultiBuffer {
		cfg.MaxFrame = min(frame.EthernetLen+frame.TagLen+nic.MTU, longestFrame)
	}
	if zeroCopy {
		// The NIC's own ring is filled from these chunks.
		cfg.Spare = max(nic.RxRing+slack, leastSpare)
	}
	if r.Frames == 0 {
		shrink(&cfg, r.contexts(), budget)
	}
	return cfg
}

// shrink fits cfg into budget bytes, or comes as near as it can. The first
// favoured rings are those of the endpoint that is opening. Most processes have
// no other, so those stay up to eight times as large as the rest.
func shrink(cfg *xsk.Config, favoured, budget int) {
	first, rest := cfg.Rings[:favoured], cfg.Rings[favoured:]
	halve := func(rings []int) {
		for i := range rings {
			rings[i] /= 2
		}
	}
	shrinkRings := func(least int) {
		for cfg.Memory() > budget {
			switch {
			case len(rest) > 0 && rest[0] > max(first[0]/8, smallestRing):
				halve(rest)
			case first[0] > least:
				halve(first)
			default:
				return
			}
		}
	}

	shrinkRings(roomyRing)
	wanted := cfg.Spare
	cfg.Spare = min(wanted, leastSpare)
	shrinkRings(smallestRing)
	// The driver gets back what is left over.
	left := max(budget-cfg.Memory(), 0) / (cfg.Queues * cfg.Chunk)
	cfg.Spare = min(wanted, cfg.Spare+left)
}
