package main

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func scaleCases() []benchCase {
	const onSockets, simulated = 10_000, 100_000
	crowded := polledPing.by("rxd").named("rxd-crowded")
	crowded.job.Crowd = onSockets
	crowded.crowd = &job{Transport: "rxd-crowd", Size: small, Crowd: onSockets}
	inSim := func(name string, crowd int) contender {
		return contender{name: name, alone: true, job: job{Transport: "rxd-sim", Size: small, Poll: true, Crowd: crowd}}
	}
	contexts := func(n int) contender {
		j := smallStream
		j.Transport, j.Variant, j.Flows = "rxd-contexts", "shm", n
		return contender{name: fmt.Sprint("rxd-", n), job: j, alone: true, spread: true}
	}
	targets := func(crowd float64) []target {
		return []target{
			atLeast("rxd-crowded", crowd).in(peers), atMost("rxd-crowded", 4096).in(peerBytes),
			atMost("rxd-crowded", 1.1).times("rxd"),
		}
	}
	return group("scale", benchCase{
		name: "peers", title: "64 B round trip among 10,000 idle peers", metric: p50,
		contenders: []contender{polledPing.by("rxd"), crowded},
		targets:    targets(onSockets),
	}, benchCase{
		name: "peers-sim", title: "Work for a round trip among 100,000 simulated peers", metric: p50,
		contenders: []contender{inSim("rxd", 0), inSim("rxd-crowded", simulated)},
		targets:    targets(simulated),
	}, benchCase{
		name: "contexts", title: "64 B messages through one context and two, on shared memory", metric: opsPerSecond,
		network:    network{oneHost: true},
		contenders: []contender{contexts(1), contexts(2)},
		targets:    []target{atLeast("rxd-2", 1.7).times("rxd-1")},
	})
}

func operationCases() []benchCase {
	op := func(p pattern, size, window int) contender {
		return job{Pattern: p, Size: size, Window: window, Poll: window == 1}.by("rxd").named("rxd-" + string(p))
	}
	matching := func(p pattern, what string) benchCase {
		among := func(name string, crowd int) contender {
			return contender{name: name, alone: true, job: job{Transport: "rxd-match", Pattern: p, Size: 8, Poll: true, Crowd: crowd}}
		}
		return benchCase{
			name: "match-" + string(p), title: "Matching a tag among " + what, metric: nsPerOp,
			network:    network{oneHost: true},
			contenders: []contender{among("rxd-1", 1), among("rxd-100000", 100_000)},
			targets:    []target{atMost("rxd-100000", 2).times("rxd-1")},
		}
	}
	return group("ops", benchCase{
		name: "rma-ping", title: "8 B round trip: message, read, fetch-add", metric: p50,
		contenders: []contender{op(ping, 8, 1).named("rxd"), op(read, 8, 1), op(fetchAdd, 8, 1)},
		targets: []target{
			atMost("rxd-read", 1.15).times("rxd"), atMost("rxd-fetch-add", 1.15).times("rxd"), noAllocs("rxd-fetch-add"),
		},
	}, benchCase{
		name: "rma-bw", title: "1 MiB messages, writes and reads", metric: gbps,
		contenders: []contender{largeStream.by("rxd"), op(write, large, largeStream.Window), op(read, large, largeStream.Window)},
		targets:    []target{atLeast("rxd-write", 0.95).times("rxd"), atLeast("rxd-read", 0.95).times("rxd")},
	}, matching(posted, "posted receives"), matching(waiting, "waiting messages"), benchCase{
		name: "rpc", title: "64 B requests from 1,000 goroutines", metric: opsPerSecond,
		contenders: job{Pattern: calls, Size: small, Flows: 1000}.byEach("rxd", "net/rpc"),
		targets:    []target{atLeast("rxd", 1).times("net/rpc")},
	})
}

func xdpCases() []benchCase {
	return group("xdp", benchCase{
		name: "xdp-ping", title: "64 B round trip, AF_XDP in copy mode", metric: p50,
		contenders: []contender{polledPing.by("rxd").via("xdp"), polledPing.by("rxd")},
		targets:    []target{atMost("rxd-xdp", 0.6).times("rxd"), noAllocs("rxd-xdp")},
	}, benchCase{
		name: "xdp-rate", title: "64 B datagrams, AF_XDP and sendmmsg without GSO", metric: opsPerSecond,
		contenders: []contender{smallStream.by("udpx").via("xdp"), smallStream.by("udpx").via("nogso"), smallStream.by("udp")},
		targets:    []target{atLeast("udpx-xdp", 1.5).times("udp"), noAllocs("udpx-xdp")},
	}, benchCase{
		name: "xdp-bw", title: "1 MiB messages, AF_XDP in copy mode", metric: gbps,
		contenders: []contender{largeStream.by("rxd").via("xdp"), largeStream.by("rxd")},
	}, benchCase{
		name: "xdp-bw-packet", title: "1 MiB messages, AF_XDP in copy mode, offloads off", metric: gbps,
		network:    network{Config: testnet.Config{PerPacket: true}},
		contenders: []contender{largeStream.by("rxd").via("xdp"), largeStream.by("rxd")},
		targets:    []target{atLeast("rxd-xdp", 1).times("rxd")},
	})
}

func libfabricCases() []benchCase {
	// fi_pingpong has one message in flight and gives a mean, so we do the same.
	ours := func(size int) contender { return job{Pattern: ping, Size: size, Poll: true, Libfabric: true}.by("rxd") }
	return group("libfabric", benchCase{
		name: "fi-ping", title: "64 B round trip on libfabric's wire", metric: mean,
		contenders: []contender{ours(small), libfabric(rxdProvider, small, mean)},
		targets:    []target{atMost("rxd", 1).times("libfabric")},
	}, benchCase{
		name: "fi-bw", title: "1 MiB ping-pong on libfabric's wire", metric: gbps,
		contenders: []contender{ours(large), libfabric(rxdProvider, large, gbps)},
		targets:    []target{atLeast("rxd", 3).times("libfabric")},
	})
}

func sealedCases() []benchCase {
	sealed := func(j job) contender {
		j.Sealed = true
		return j.by("rxd").named("rxd-sealed")
	}
	certified := func(j job) contender {
		j.Certified = true
		return j.by("rxd").named("rxd-tls")
	}
	return group("sealed", openingCase(), benchCase{
		name: "sealed-ping", title: "64 B round trip, encrypted", metric: p50,
		contenders: []contender{sealed(polledPing), certified(polledPing), polledPing.by("rxd"), blockingPing.by("quic-go")},
		targets:    []target{atMost("rxd-sealed", 1.15).times("rxd"), noAllocs("rxd-sealed"), noAllocs("rxd-tls")},
	}, benchCase{
		name: "sealed-bw", title: "1 MiB messages, encrypted", metric: gbps,
		contenders: []contender{sealed(largeStream), certified(largeStream), largeStream.by("quic-go")},
		targets:    []target{atLeast("rxd-sealed", 2.5).times("quic-go")},
	})
}

func shmCases() []benchCase {
	return group("shm", benchCase{
		name: "shm-ping", title: "64 B round trip within a host", metric: p50, network: network{oneHost: true},
		contenders: []contender{polledPing.by("rxd").via("shm"), polledPing.by("rxd"), libfabric("shm", small, mean)},
		targets:    []target{atMost("rxd-shm", 0.25).times("rxd"), atMost("rxd-shm", 2.5).times("libfabric")},
	}, benchCase{
		name: "shm-bw", title: "1 MiB messages within a host", metric: gbps, network: network{oneHost: true},
		contenders: []contender{largeStream.by("rxd").via("shm"), largeStream.by("rxd"), libfabric("shm", large, gbps)},
		targets:    []target{atLeast("rxd-shm", 1.5).times("rxd"), atLeast("rxd-shm", 1).times("libfabric")},
	})
}

// rails shapes one rail to each rate, with a queue of 2 ms.
func rails(rates ...float64) network {
	return network{Config: testnet.Config{Middle: true, Rails: len(rates)}, prepare: func(p *testnet.Pair) {
		for i, rate := range rates {
			p.Rail(i).Shape(testnet.Shape{Rate: rate, Queue: int(rate / 8 * (2 * time.Millisecond).Seconds())})
		}
	}}
}

func railCases() []benchCase {
	striped := job{Pattern: stream, Size: large, Window: 8}.by("rxd").via("rails")
	// Smaller messages show a stall to within a few milliseconds.
	watched := job{Pattern: stream, Size: 256 << 10, Window: 8}.by("rxd").via("rails")
	cut := rails(1e9, 1e9)
	cut.midway = func(p *testnet.Pair) { p.Rail(0).Partition() }
	return group("mrail", benchCase{
		name: "rails", title: "Two rails of 1 Gbit/s", metric: gbps, network: rails(1e9, 1e9),
		contenders: []contender{striped, largeStream.by("tcp")},
		targets:    []target{atLeast("rxd-rails", 1.8)},
	}, benchCase{
		name: "rails-uneven", title: "Rails of 1 and 0.25 Gbit/s", metric: gbps, network: rails(1e9, 0.25e9),
		contenders: []contender{striped},
		targets:    []target{atLeast("rxd-rails", 1.1)},
	}, benchCase{
		name: "rails-cut", title: "The first of two rails is cut mid-transfer", metric: stall, network: cut,
		contenders: []contender{watched},
		targets:    []target{atMost("rxd-rails", 50)},
	})
}
