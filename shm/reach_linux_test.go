package shm_test

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/shm"
)

func TestTranslatedAddressReachesWhatTheKernelSays(t *testing.T) {
	h := testnet.NewHost(t)
	var client, local, backend *rxd.Endpoint
	h.Do(func() {
		client = rxdtest.Open(t, rxd.Config{Driver: shm.Driver{}})
		local = rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:7000", Driver: shm.Driver{}})
		backend = rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:7001"})
	})
	h.Redirect(7000, 7001)
	ctx := rxdtest.Context(t)
	rxdtest.Must(t, client.Send(ctx, rxdtest.Handle(t, client, local), nil))
	if wrong, right := local.Stats().Peers, backend.Stats().Peers; wrong != 0 || right != 1 {
		t.Errorf("the endpoint at the address has %d sessions, and the one that it is translated to has %d", wrong, right)
	}
}

// serverWithoutDescriptors uses up all that its endpoint has left it.
var serverWithoutDescriptors = testnet.Register("server-without-descriptors", func([]string) error {
	ep, err := rxd.Open(rxd.Config{Addr: "127.0.0.1:7000", Driver: shm.Driver{}})
	if err != nil {
		return err
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{}); err != nil {
		return err
	}
	fmt.Println("ready")
	for err == nil {
		_, _, err = ep.Recv(context.Background(), nil)
	}
	return err
})

func TestServerWithoutDescriptorsIsReachedByTheNetwork(t *testing.T) {
	h := testnet.NewHost(t)
	h.Start(serverWithoutDescriptors.Command()).ReadLine()
	var client *rxd.Endpoint
	h.Do(func() { client = rxdtest.Open(t, rxd.Config{Driver: shm.Driver{}}) })
	to, err := client.AV().Insert(netip.MustParseAddrPort("127.0.0.1:7000"))
	rxdtest.Must(t, err)
	rxdtest.Must(t, client.Send(rxdtest.Context(t), to, nil))
}
