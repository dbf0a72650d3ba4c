package main

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func Example() {
	main()
	// Output:
	// colour: "green", <nil>
	// shape: "round", <nil>
	// size: "", no such key
}

func TestClientsRaceForOneBucket(t *testing.T) {
	const clients, each = 4, 10
	var keys []string
	for i := 0; len(keys) < clients*each; i++ {
		if key := fmt.Sprint(i); bucketOf(key) == bucketsAt {
			keys = append(keys, key)
		}
	}
	ctx, cfg := rxdtest.Context(t), rxd.Config{Addr: "127.0.0.1:0"}
	server := rxdtest.Open(t, cfg)
	region, err := server.Register(make([]byte, 1<<20), rxd.RemoteRead|rxd.RemoteWrite)
	rxdtest.Must(t, err)
	connect := func() *store {
		ep := rxdtest.Open(t, cfg)
		return &store{ep, rxdtest.Handle(t, ep, server), region.Key()}
	}

	var wg sync.WaitGroup
	for c := range clients {
		s := connect()
		wg.Go(func() {
			for _, key := range keys[c*each:][:each] {
				if err := s.put(ctx, key, strings.Repeat(key, 1000)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()

	s := connect()
	if err := s.put(ctx, keys[0], strings.Repeat("x", 1<<20)); !errors.Is(err, rxd.ErrAccess) {
		t.Errorf("a put beyond the heap: %v", err)
	}
	for _, key := range keys {
		if value, err := s.get(ctx, key); value != strings.Repeat(key, 1000) {
			t.Errorf("key %s has %d bytes: %v", key, len(value), err)
		}
	}
}
