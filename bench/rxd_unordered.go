package main

import (
	"time"

	"github.com/udpfab/udpfab/rxd"
)

func unorderedCases() []benchCase {
	heartbeats := func(name string, p pattern, variant string) contender {
		return job{Pattern: p, Size: 256 << 20, Variant: variant, Gap: time.Millisecond}.by("rxd-heartbeat").named(name)
	}
	const twoMilliseconds = 2000
	access := func(name string, p pattern, variant string) contender {
		return job{Pattern: p, Size: 8 << 10, Window: 64, Variant: variant}.by("rxd-mix").named(name)
	}
	return group("unordered", benchCase{
		name: "heartbeat", title: "A 64 B send beside 256 MiB writes or reads", metric: p99, stretch: 2,
		contenders: []contender{
			heartbeats("rxd-write", write, ""), heartbeats("rxd-read", read, ""), heartbeats("rxd-write-ordered", write, inOrder),
		},
		targets: []target{atMost("rxd-write", twoMilliseconds), atMost("rxd-read", twoMilliseconds)},
	}, benchCase{
		name: "mix", title: "64 reads and writes of 8 KiB at a time, 10 ms round trip", metric: opsPerSecond,
		network: bottleneck(1e9, 1_250_000, 10*time.Millisecond),
		contenders: []contender{
			access("rxd-mix", readsAndWrites, ""), access("rxd-writes", write, inOrder), access("rxd-mix-ordered", readsAndWrites, inOrder),
		},
		targets: []target{atLeast("rxd-mix", 0.9).times("rxd-writes")},
	})
}

const readsAndWrites pattern = "read+write"

// inOrder is the Variant of a job that does without the flag Unordered.
const inOrder = "in-order"

func (j job) orderFlag() rxd.Flags {
	if j.Variant == inOrder {
		return 0
	}
	return rxd.Unordered
}

// accessAt returns the job's i-th operation on the server's memory.
func (e *endpoint) accessAt(i int) rxd.Op {
	op := rxd.Op{Kind: rxd.OpWrite, Peer: e.peer, Key: e.Peer.Key, Offset: uint64(i * e.Size), Buf: payload(e.Size), ID: uint64(i)}
	if e.Pattern == read || e.Pattern == readsAndWrites && i%2 == 1 {
		op.Kind = rxd.OpRead
	}
	return op
}

// besideMemory returns a transport whose server offers a region and drops any
// message, and whose client runs the given program.
func besideMemory(client func(*endpoint) error) transport {
	return func(j job, m *meter) error {
		e, err := openEndpoint(j, m, rxd.Config{Addr: j.bindAddr()})
		if err != nil {
			return err
		}
		m.counters = func() metrics { return countersOf(e) }
		if !j.Server {
			return client(e)
		}
		region, err := e.Register(payload(max(j.Window, 1)*j.Size), rxd.RemoteRead|rxd.RemoteWrite)
		if err != nil {
			return err
		}
		m.ready(greeting{Addr: e.LocalAddr(), Key: region.Key()})
		for err == nil {
			_, err = e.Do(background, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Discard})
		}
		return err
	}
}

// sendHeartbeats times small sends, each until a receive has taken it, while
// another goroutine keeps an ordered transfer going.
func (e *endpoint) sendHeartbeats() error {
	transfer := e.accessAt(0)
	e.m.spawn(func() (err error) {
		for err == nil {
			_, err = e.Do(background, transfer)
		}
		return err
	})
	e.m.ready(greeting{})
	beat := rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete | e.orderFlag(), Peer: e.peer, Buf: payload(small)}
	return e.callForEver(e.m, func() error {
		_, err := e.Do(background, beat)
		return err
	})
}

// mixAccesses keeps Window operations in flight.
func (e *endpoint) mixAccesses() error {
	ops := make([]rxd.Op, e.Window)
	for i := range ops {
		ops[i] = e.accessAt(i)
		ops[i].Flags = e.orderFlag()
	}
	e.m.ready(greeting{})
	return e.keepInFlight(ops)
}
