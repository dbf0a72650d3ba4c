package rxd_test

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

const computingPort = 9001

// computingServer answers its first message by starting goroutines that never
// block. It prints a line when the first of them runs, and when the last does.
var computingServer = testnet.Register("computing", func([]string) error {
	const goroutines = 10_000 // Their first time slices take nearly a minute.
	runtime.GOMAXPROCS(2)
	e, err := rxd.Open(rxd.Config{Addr: fmt.Sprint(":", computingPort)})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	if _, _, err := e.Recv(context.Background(), nil); err != nil {
		return err
	}
	var started atomic.Int32
	for range goroutines {
		go func() {
			if n := started.Add(1); n == 1 || n == goroutines {
				fmt.Println(n)
			}
			for started.Load() < goroutines {
			}
		}()
	}
	for err == nil {
		_, _, err = e.Recv(context.Background(), nil)
	}
	return err
})

func TestAServerThatComputesIsNotTakenForDead(t *testing.T) {
	pair := testnet.NewPair(t, testnet.Config{})
	server := pair.B.Start(computingServer.Command())
	server.ReadLine()
	var e *rxd.Endpoint
	var err error
	pair.A.Do(func() { e, err = rxd.Open(rxd.Config{}) })
	rxdtest.Must(t, err)
	defer e.Close()
	to, err := e.AV().Insert(netip.AddrPortFrom(pair.B.IPv4, computingPort))
	rxdtest.Must(t, err)
	rxdtest.Must(t, e.Send(t.Context(), to, nil))
	server.ReadLine()
	for range 5 {
		time.Sleep(100 * time.Millisecond)
		rxdtest.Must(t, e.Send(t.Context(), to, nil))
	}
	server.Kill()
	if _, err := server.ReadLineWithin(time.Minute); err == nil {
		t.Error("the acks waited until every goroutine had run")
	}
}
