// Package xsk holds AF_XDP sockets, their frame memory (UMEM), their rings, and the
// XDP program that steers datagrams to them. All but its Config needs Linux.
//
// The kernel allows one UMEM on a queue, so the endpoints on a NIC share a
// [Pool], which has each queue's memory and its fill and completion rings. Each
// endpoint has a [Port]: a receiving socket on every queue, and a sending
// socket on one of them.
//
// The memory is cut into chunks. A frame takes one chunk, or several in a
// multi-buffer pool. A chunk has one holder at a time, and goes round one of
// two circles:
//
//	fill ring -> kernel -> receive ring -> Port.Recv -> Port.Refill -> fill ring
//	Port.Queue -> transmit ring -> kernel -> completion ring -> Port.Queue
package xsk

const (
	// txChunks is how many chunks each port has for sending.
	txChunks = 512

	// Headroom is what the kernel leaves unused at the start of a chunk that it
	// receives into (XDP_PACKET_HEADROOM).
	Headroom = 256

	// MinPart is the fewest bytes that a driver puts in a 4 KiB chunk before it
	// goes on to the next. Some round the room down to whole KiB.
	MinPart = 3072
)

// A Config shapes a Pool.
type Config struct {
	Ifindex  int
	Queues   int // receive queues, which are all bound
	TxQueues int // how many of those can also send

	// Rings has an entry for each port: how many chunks it can hold on each
	// queue, whether they wait or are lent. Each is a power of two.
	Rings []int
	// Spare is how many more chunks each queue has. No port can take those
	// from the driver, which in zero-copy needs them for the host's traffic.
	Spare int

	Chunk    int // bytes in a chunk: 2048 or 4096
	MaxFrame int // the longest frame that is sent or received; longer ones go to the kernel

	ZeroCopy        bool
	MultiBuffer     bool // a frame may take several chunks; needs Linux 6.6
	ChecksumOffload bool // ask the device to finish checksums, if the kernel can
	Generic         bool // the kernel runs the program, after the driver

	// TakesUnfinished accepts a datagram whose sender, on this machine, left the
	// checksum to a device that it never crossed. Otherwise copy mode leaves it to
	// the kernel, which alone knows whether it is one datagram or a train to be split.
	TakesUnfinished bool
}

// RxChunks returns how many chunks each queue has for receiving.
func (c *Config) RxChunks() int {
	n := c.Spare
	for _, ring := range c.Rings {
		n += ring
	}
	return n
}

// Memory returns how many bytes a pool locks.
func (c *Config) Memory() int {
	return (c.Queues*c.RxChunks() + len(c.Rings)*txChunks) * c.Chunk
}

// senders returns how many ports send on a queue. Port i sends on queue
// i%TxQueues, because a driver batches only for a queue with a single sender.
func (c *Config) senders(queue int) int {
	if queue >= c.TxQueues {
		return 0
	}
	return (len(c.Rings) - queue + c.TxQueues - 1) / c.TxQueues
}
