package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

const (
	small = 64
	large = 1 << 20
)

// The usual jobs, for any transport.
var (
	blockingPing = job{Pattern: ping, Size: small}
	polledPing   = job{Pattern: ping, Size: small, Poll: true}
	smallStream  = job{Pattern: stream, Size: small, Window: 2048}
	largeStream  = job{Pattern: stream, Size: large, Window: 4}
)

// by has a transport do the job, under the transport's name.
func (j job) by(transport string) contender {
	j.Transport = transport
	if transport == "tcp" {
		j.Variant = "cubic"
	}
	return contender{name: transport, job: j}
}

func (j job) byEach(transports ...string) (contenders []contender) {
	for _, t := range transports {
		contenders = append(contenders, j.by(t))
	}
	return contenders
}

// via picks a variant of the contender's transport, and adds it to the name.
func (k contender) via(variant string) contender {
	k.name, k.job.Variant = k.name+"-"+variant, variant
	return k
}

func (k contender) named(name string) contender { k.name = name; return k }

// libfabric is fi_pingpong, which reports only a mean.
func libfabric(provider string, size int, metric string) contender {
	return contender{name: "libfabric", metric: metric, job: job{Transport: "fi_pingpong", Variant: provider, Size: size}}
}

const rxdProvider = "udp;ofi_rxd"

// noAllocs leaves room for the few that measuring makes in a run, and no more.
func noAllocs(who string) target { return atMost(who, 0.001).in(allocs) }

func group(name string, cases ...benchCase) []benchCase {
	for i := range cases {
		cases[i].group = name
	}
	return cases
}

func allCases() []benchCase {
	return slices.Concat(deployedCases(), connCases(), computingCases(), coreCases(), bulkCases(), lossCases(), congestionCases(), scaleCases(), operationCases(),
		xdpCases(), libfabricCases(), sealedCases(), shmCases(), railCases(), routeCases(), unorderedCases(), collCases(), rpcCases(), sweepCases())
}

func coreCases() []benchCase {
	tagged := smallStream
	tagged.Tagged = true
	return group("core", benchCase{
		name: "ping-poll", title: "64 B round trip, busy-polled", metric: p50,
		contenders: append(polledPing.byEach("rxd", "udp", "tcp"), polledPing.by("udp").via("unconnected"),
			libfabric(rxdProvider, small, mean), libfabricOnTCP(small, mean), ucx(small, p50)),
		targets: []target{
			atMost("rxd", 1.45).times("udp"), atMost("rxd", 1).times("ucx"), atMost("rxd", 0.5).times("libfabric"), noAllocs("rxd"),
			atMost("rxd", 1.1).times("udp").asGoal(),
		},
	}, benchCase{
		name: "ping", title: "64 B round trip, blocking calls", metric: p50,
		contenders: blockingPing.byEach("rxd", "tcp", "quic-go", "kcp-go"),
		targets:    []target{atMost("rxd", 0.6).times("tcp")},
	}, benchCase{
		name: "rate", title: "64 B messages, one way", metric: opsPerSecond,
		contenders: append(smallStream.byEach("rxd", "udp", "tcp", "quic-go", "kcp-go"), tagged.by("rxd").named("rxd-tagged")),
		targets: []target{
			atLeast("rxd", 0.5).times("tcp"), atLeast("rxd-tagged", 0.5).times("tcp"), noAllocs("rxd"), atLeast("rxd", 1.5).times("tcp").asGoal(),
		},
	}, benchCase{
		name: "bw", title: "1 MiB messages, one way", metric: gbps,
		contenders: append(largeStream.byEach("rxd", "udp", "tcp", "quic-go", "kcp-go"), largeStream.by("tcp").via("bbr")),
		targets: []target{
			atLeast("rxd", 0.8).times("tcp-bbr"), atLeast("rxd", 6).times("quic-go"), atLeast("rxd", 1).times("tcp-bbr").asGoal(),
		},
	})
}

func lossy(percent int) network {
	return network{
		Config:  testnet.Config{PerPacket: true},
		prepare: func(p *testnet.Pair) { p.Loss(float64(percent) / 100) },
	}
}

func lossCases() []benchCase {
	var cases []benchCase
	deep := job{Pattern: stream, Size: large, Window: 8}
	for _, percent := range []int{1, 5} {
		pings := benchCase{
			name: fmt.Sprint("ping-loss", percent), title: fmt.Sprintf("64 B round trip, %d%% loss each way", percent),
			metric: p99, network: lossy(percent), stretch: 2,
			contenders: blockingPing.byEach("rxd", "tcp", "quic-go", "kcp-go"),
		}
		if percent == 1 {
			pings.targets = []target{atMost("rxd", 0.015).times("quic-go")}
		}
		cases = append(cases, pings, benchCase{
			name: fmt.Sprint("bw-loss", percent), title: fmt.Sprintf("1 MiB messages, %d%% loss each way", percent),
			metric: gbps, network: lossy(percent),
			contenders: append(deep.byEach("rxd", "tcp", "quic-go", "kcp-go"), deep.by("tcp").via("bbr")),
			targets:    []target{atLeast("rxd", 1).times("tcp"), atLeast("rxd", 1).times("tcp-bbr")},
		})
	}
	return group("loss", cases...)
}

// bottleneck shapes the way to the server. The way back has only the delay.
func bottleneck(rate float64, queue int, roundTrip time.Duration) network {
	return network{Config: testnet.Config{Middle: true}, prepare: func(p *testnet.Pair) {
		p.From(p.A).Shape(testnet.Shape{Rate: rate, Queue: queue, Delay: roundTrip / 2})
		p.From(p.B).Shape(testnet.Shape{Delay: roundTrip / 2})
		for _, h := range []*testnet.Host{p.A, p.B} {
			// TCP's default buffers would be too small for a long path.
			h.Sysctl("net.ipv4.tcp_wmem", "4096 16384 33554432")
			h.Sysctl("net.ipv4.tcp_rmem", "4096 131072 33554432")
		}
	}}
}

// longPath has a 50 ms round trip and a queue of as much again.
func longPath(rate float64) network { return bottleneck(rate, int(rate/8/20), 50*time.Millisecond) }

func congestionCases() []benchCase {
	// At these rates 1 MiB messages would be too few to count by.
	incast := job{Pattern: stream, Size: 64 << 10, Window: 4, Flows: 32}
	bulk := job{Pattern: stream, Size: 256 << 10, Window: 64}
	// A second CUBIC flow shows how fair the kernel is to itself.
	besideCubic := []contender{bulk.by("rxd"), bulk.by("tcp")}
	for i := range besideCubic {
		besideCubic[i].beside = new(bulk.by("tcp").job)
	}
	mixed := job{Pattern: pingInBulk, Size: large, Window: 4}.by("rxd")
	mixedTCP := blockingPing.by("tcp").named("tcp-2-conns")
	mixedTCP.beside = new(largeStream.by("tcp").job)

	return group("congestion", benchCase{
		name: "incast", title: "32 senders into 1 Gbit/s with a 128 KB queue", metric: gbps,
		network: bottleneck(1e9, 128_000, 0), stretch: 2,
		contenders: incast.byEach("rxd", "tcp"),
		targets:    []target{atLeast("rxd", 0.9), atMost("rxd", 5).in(resent), atLeast("rxd", 0.9).in(jain)},
	}, benchCase{
		name: "fair-short", title: "Beside one CUBIC flow: 1 Gbit/s, 128 KB queue", metric: gbps,
		network: bottleneck(1e9, 128_000, 0), stretch: 2,
		contenders: besideCubic,
		targets:    []target{atMost("rxd", 2).in(imbalance)},
	}, benchCase{
		name: "fair-long", title: "Beside one CUBIC flow: 100 Mbit/s, 50 ms", metric: gbps,
		// CUBIC takes 10 s from one loss to the next here, and several to share out the link.
		network: longPath(100e6), stretch: 45, maxRounds: 3,
		contenders: besideCubic,
		targets:    []target{atMost("rxd", 2).in(imbalance)},
	}, benchCase{
		name: "long", title: "500 Mbit/s, 50 ms", metric: gbps,
		network: longPath(500e6), stretch: 5,
		contenders: bulk.byEach("rxd", "tcp", "quic-go"),
		targets:    []target{atLeast("rxd", 0.4)},
	}, benchCase{
		name: "reorder", title: "1 MiB messages, 20% of packets 200 µs late", metric: gbps,
		network: network{
			Config:  testnet.Config{Middle: true, PerPacket: true},
			prepare: func(p *testnet.Pair) { p.Shape(testnet.Shape{Reorder: 0.2}) },
		},
		contenders: largeStream.byEach("rxd", "tcp", "quic-go"),
		targets:    []target{atMost("rxd", 1).in(resent)},
	}, benchCase{
		name: "ping-bulk", title: "64 B round trip beside bulk data to the same peer", metric: p99,
		contenders: []contender{mixed, mixedTCP},
		targets:    []target{atMost("rxd", 1000)},
	})
}
