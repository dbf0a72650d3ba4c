// Peer is one side of a conversation between two versions of the project. This
// file is also built inside the release, so it uses only what that has.
//
//	peer plain|secret [ADDR]
//
// Without an address it prints its own, and waits to be greeted. Each side then
// runs every kind of operation against the other.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// These let the file that only today's tree has use what is new.
var (
	config rxd.Config
	flags  rxd.Flags
)

const regionKey, regionSize = 7, 1 << 20

var sizes = []int{0, 1, 1400, 5000, 64 << 10, 70_000, regionSize}

func main() {
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, "peer:", err)
		os.Exit(1)
	}
}

func run(protection string, dial []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	config.Addr = "127.0.0.1:0"
	if protection == "secret" {
		config.Secret = content(rxd.SecretLen)
	}
	e, err := rxd.Open(config)
	if err != nil {
		return err
	}
	if _, err := e.RegisterKey(make([]byte, regionSize+8), rxd.RemoteRead|rxd.RemoteWrite, regionKey); err != nil {
		return err
	}
	other, err := meet(ctx, e, dial)
	if err != nil {
		return err
	}
	received := make(chan error, 1)
	go func() { received <- receiveAll(ctx, e) }()
	if err := errors.Join(useMemory(ctx, e, other), sendAll(ctx, e, other), <-received); err != nil {
		return err
	}
	return e.Shutdown(ctx)
}

func meet(ctx context.Context, e *rxd.Endpoint, dial []string) (av.Addr, error) {
	if len(dial) == 0 {
		fmt.Println(e.LocalAddr())
		_, other, err := e.Recv(ctx, nil)
		return other, err
	}
	other, err := e.AV().Insert(netip.MustParseAddrPort(dial[0]))
	if err != nil {
		return 0, err
	}
	return other, e.Send(ctx, other, nil)
}

func content(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b) // It never fails.
	return b
}

func useMemory(ctx context.Context, e *rxd.Endpoint, other av.Addr) error {
	for i, size := range sizes {
		back := make([]byte, size)
		for _, op := range []rxd.Op{{Kind: rxd.OpWrite, Buf: content(size)}, {Kind: rxd.OpRead, Buf: back}} {
			op.Peer, op.Key, op.Flags = other, regionKey, flags
			if _, err := e.Do(ctx, op); err != nil {
				return err
			}
		}
		old, err := e.FetchAdd(ctx, other, regionKey, regionSize, 1)
		if err != nil {
			return err
		}
		if !bytes.Equal(back, content(size)) || old != uint64(i) {
			return fmt.Errorf("%d bytes came back changed, or addition %d found %d", size, i, old)
		}
	}
	return nil
}

func sendAll(ctx context.Context, e *rxd.Endpoint, other av.Addr) error {
	for _, size := range sizes {
		op := rxd.Op{Kind: rxd.OpSend, Flags: flags | rxd.Tagged | rxd.DeliveryComplete, Tag: uint64(size), Peer: other, Buf: content(size)}
		if _, err := e.Do(ctx, op); err != nil {
			return err
		}
	}
	return nil
}

func receiveAll(ctx context.Context, e *rxd.Endpoint) error {
	for _, size := range sizes {
		got, err := e.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: uint64(size)})
		if err != nil {
			return err
		}
		if !bytes.Equal(got.Buf, content(size)) {
			return fmt.Errorf("a message of %d bytes arrived changed", size)
		}
	}
	return nil
}
