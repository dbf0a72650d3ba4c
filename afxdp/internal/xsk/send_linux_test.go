package xsk

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A veth frees each frame at once, so only the option shows what a NIC would meet.
func TestSendBufferHoldsTheRing(t *testing.T) {
	testnet.NeedRoot(t)
	h := testnet.NewPair(t, testnet.Config{}).A
	cfg := Config{Ifindex: h.Index, Queues: 1, TxQueues: 1, Rings: []int{64}, Chunk: 2048}
	var pool *Pool
	var err error
	h.Do(func() { pool, err = Open(cfg) })
	if err != nil {
		t.Fatal(err)
	}
	defer pool.Close()
	var port *Port
	h.Do(func() { port, err = pool.Take() })
	if err != nil {
		t.Fatal(err)
	}
	size, err := unix.GetsockoptInt(port.tx.socket.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	if want := txChunks * cfg.Chunk; err != nil || size < want {
		t.Errorf("the send buffer is %d bytes (error %v), want at least %d", size, err, want)
	}
}
