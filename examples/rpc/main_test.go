package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

func Example() {
	main()
	// Output:
	// sleep 1ms: slept 1ms
	// sleep 1h: out of time
	// sleep soon: the handler said: time: invalid duration "soon"
	// dream 1ms: it did not run: rpc: call "dream": unknown method; not sent
	// fetched 4194304 bytes
}

func TestBlobLandsInTheCallersBuffer(t *testing.T) {
	open := func() *rpc.Node {
		n, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
		rxdtest.Must(t, err)
		t.Cleanup(func() { _ = n.Close() })
		return n
	}
	client, server, blob := open(), open(), rxdtest.Pattern(1, 300_000)
	serveBlob(server, blob)
	ctx, to := rxdtest.Context(t), rxdtest.Handle(t, client.Endpoint(), server.Endpoint())

	got, err := fetchBlob(ctx, client, to, make([]byte, 1<<20))
	rxdtest.Must(t, err)
	rxdtest.Same(t, got, blob)

	_, err = fetchBlob(ctx, client, to, make([]byte, len(blob)-1))
	if failure, ok := errors.AsType[*rpc.HandlerError](err); !ok || !strings.Contains(failure.Message, rxd.ErrAccess.Error()) {
		t.Errorf("with too small a buffer: got error %v, want the handler's refused write", err)
	}
}
