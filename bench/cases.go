package main

import (
	"fmt"
	"slices"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

const (
	small = 64
	large = 1 << 20
)

// The usual jobs, for any transport.
var (
	blockingPing = job{native: pingBlocking, overConns: echoOverConns, size: small}
	polledPing   = job{native: pingPolled, overConns: echoOverConns, size: small, poll: true}
	smallStream  = messages(small, 2048)
	largeStream  = messages(large, 4)
)

func messages(size, window int) job {
	return job{native: sendMessages, overConns: sendFrames, oneWay: true, size: size, window: window}
}

func (j job) withFlows(n int) job { j.flows = n; return j }

// besideTCP has the other job run on TCP meanwhile.
func (j job) besideTCP(other job) job { j.beside = &contender{other, onTCP}; return j }

// noAllocs leaves room for the few that measuring makes in a run, and no more.
func noAllocs(who string) target { return atMost(who, 0.001).in(allocs) }

// nearBareLoop holds a contender to what UDP sockets can do at all.
func nearBareLoop(who string) target { return atLeast(who, 0.9).times("bare-loop").asGoal() }

func group(name string, cases ...benchCase) []benchCase {
	for i := range cases {
		cases[i].group = name
	}
	return cases
}

func allCases() []benchCase {
	return slices.Concat(deployedCases(), connCases(), computingCases(), coreCases(), bulkCases(), lossCases(), congestionCases(), scaleCases(), operationCases(),
		xdpCases(), libfabricCases(), sealedCases(), shmCases(), railCases(), routeCases(), unorderedCases(), collCases(), rpcCases(), grpcfabCases(), sweepCases())
}

func coreCases() []benchCase {
	unconnected := transport{name: "udp-unconnected", rival: true, program: runRawUDP(false)}
	return group("core", benchCase{
		name: "ping-poll", title: "64 B round trip, busy-polled", metric: p50,
		contenders: polledPing.by(onRXD, onUDP, onTCP, unconnected, libfabricRXD, libfabricTCP, onUCX),
		targets: []target{
			atMost("rxd", 1.45).times("udp"), atMost("rxd", 1).times("ucx"), atMost("rxd", 0.5).times("libfabric"), noAllocs("rxd"),
			atMost("rxd", 1.1).times("udp").asGoal(),
		},
	}, benchCase{
		name: "ping", title: "64 B round trip, blocking calls", metric: p50,
		contenders: blockingPing.by(onRXD, onTCP, onQUIC, onKCP),
		targets:    []target{atMost("rxd", 0.6).times("tcp")},
	}, benchCase{
		name: "rate", title: "64 B messages, one way", metric: opsPerSecond,
		contenders: smallStream.by(onRXD, onUDP, onTCP, onQUIC, onKCP, transport{name: "rxd-tagged", flags: rxd.Tagged, tag: pingTag + 1}),
		targets: []target{
			atLeast("rxd", 0.5).times("tcp"), atLeast("rxd-tagged", 0.5).times("tcp"), noAllocs("rxd"), atLeast("rxd", 1.5).times("tcp").asGoal(),
		},
	}, benchCase{
		name: "bw", title: "1 MiB messages, one way", metric: gbps,
		contenders: largeStream.by(onRXD, onUDP, onTCP, onQUIC, onKCP, onBBR),
		targets: []target{
			atLeast("rxd", 0.8).times("tcp-bbr"), atLeast("rxd", 6).times("quic-go"), atLeast("rxd", 1).times("tcp-bbr").asGoal(),
		},
	})
}

// bulkCases hold large transfers to what TCP gives on a clean link.
func bulkCases() []benchCase {
	var targets []target
	for _, who := range []string{"rxd", "rxd-write", "rxd-read"} {
		targets = append(targets, atLeast(who, 0.85).times("tcp"), atLeast(who, 1).times("ucx"), nearBareLoop(who))
	}
	return group("bulk", benchCase{
		name: "bulk-ops", title: "1 MiB messages, writes and reads, beside TCP", metric: gbps,
		contenders: largeStream.by(onRXD, byWrites, byReads, onTCP, bareLoop, onUCX, libfabricTCP),
		targets:    append(targets, noAllocs("rxd"), atLeast("rxd", 1.2).times("tcp").asGoal()),
	}, benchCase{
		name: "bulk-packet", title: "1 MiB messages beside TCP, offloads off", metric: gbps, network: offloadsOff,
		contenders: largeStream.by(onRXD, onTCP, onUCX),
	}, benchCase{
		name: "bulk-jumbo", title: "1 MiB messages beside TCP, MTU 9000", metric: gbps, network: jumboFrames,
		contenders: largeStream.by(onRXD, onTCP, onUCX),
	}, benchCase{
		name: "bulk-sealed", title: "1 MiB messages, encrypted, beside TLS", metric: gbps,
		contenders: largeStream.by(sealed.named("rxd"), onTLS),
		targets:    []target{atLeast("rxd", 1).times("tls"), atLeast("rxd", 1.3).times("tls").asGoal()},
	}, benchCase{
		name: "fetch-8-sealed", title: "8 callers fetch 1 MiB replies, encrypted", metric: opsPerSecond, deployment: unpinned,
		contenders: fetches(large).withFlows(8).by(sealed.named("rxd"), onTLS),
		targets:    []target{atLeast("rxd", 1.2).times("tls"), atLeast("rxd", 2).times("tls").asGoal()},
	})
}

func lossCases() []benchCase {
	pings := func(percent int, targets ...target) benchCase {
		return benchCase{
			name: fmt.Sprint("ping-loss", percent), title: fmt.Sprintf("64 B round trip, %d%% loss each way", percent),
			metric: p99, network: lossy(percent), stretch: 2,
			contenders: blockingPing.by(onRXD, onTCP, onQUIC, onKCP), targets: targets,
		}
	}
	bulk := func(percent int) benchCase {
		return benchCase{
			name: fmt.Sprint("bw-loss", percent), title: fmt.Sprintf("1 MiB messages, %d%% loss each way", percent),
			metric: gbps, network: lossy(percent),
			contenders: messages(large, 8).by(onRXD, onTCP, onQUIC, onKCP, onBBR),
			targets:    []target{atLeast("rxd", 1).times("tcp"), atLeast("rxd", 1).times("tcp-bbr")},
		}
	}
	return group("loss", pings(1, atMost("rxd", 0.015).times("quic-go")), bulk(1), pings(5), bulk(5))
}

func congestionCases() []benchCase {
	// At these rates 1 MiB messages would be too few to count by.
	incast, bulk := messages(64<<10, 4).withFlows(32), messages(256<<10, 64)
	// A second CUBIC flow shows how fair the kernel is to itself.
	besideCubic := bulk.besideTCP(bulk).by(onRXD, onTCP)
	return group("congestion", benchCase{
		name: "incast", title: "32 senders into 1 Gbit/s with a 128 KB queue", metric: gbps, network: shortPath, stretch: 2,
		contenders: incast.by(onRXD, onTCP),
		targets:    []target{atLeast("rxd", 0.9), atMost("rxd", 5).in(resent), atLeast("rxd", 0.9).in(jain)},
	}, benchCase{
		name: "fair-short", title: "Beside one CUBIC flow: 1 Gbit/s, 128 KB queue", metric: gbps, network: shortPath, stretch: 2,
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
		contenders: bulk.by(onRXD, onTCP, onQUIC),
		targets:    []target{atLeast("rxd", 0.4)},
	}, benchCase{
		name: "reorder", title: "1 MiB messages, 20% of packets 200 µs late", metric: gbps, network: reordering,
		contenders: largeStream.by(onRXD, onTCP, onQUIC),
		targets:    []target{atMost("rxd", 1).in(resent)},
	}, benchCase{
		name: "ping-bulk", title: "64 B round trip beside bulk data to the same peer", metric: p99,
		contenders: []contender{
			{job{native: pingInBulk, size: large, window: 4}, onRXD},
			{blockingPing.besideTCP(largeStream), onTCP.named("tcp-2-conns")},
		},
		targets: []target{atMost("rxd", 1000)},
	})
}

func routeCases() []benchCase {
	bulk, downloads := messages(256<<10, 16), job{overConns: getOverHTTP, reply: large, flows: 16}
	hole := func(name, title string, leaf func(*testnet.Spines) *testnet.Host) benchCase {
		return benchCase{
			name: name, title: title, metric: stall, network: blackHole(leaf),
			contenders: messages(64<<10, 4).by(transport{name: "rxd-watched", watched: true}),
			targets:    []target{atMost("rxd-watched", 100)},
		}
	}
	return group("routes", benchCase{
		name: "spines-http", title: "net/http, 16 connections over four routes of 500 Mbit/s, 1 MiB replies", metric: gbps,
		network: fourSpines, stretch: 2, deployment: unpinned,
		contenders: downloads.by(onStream, onTCP),
		targets:    []target{atLeast("stream", 0.8).times("tcp")},
	}, benchCase{
		name: "fair-http", title: "net/http, 16 connections beside 16 on TCP: one route of 1 Gbit/s", metric: gbps,
		network: func(t *trial) { t.spines(1, 1e9) }, stretch: 8, // A reply takes about a second.
		contenders: downloads.besideTCP(downloads).by(onStream),
		targets:    []target{atMost("stream", 1).in(overOther)},
	}, benchCase{
		name: "spines", title: "One transfer over four routes of 500 Mbit/s", metric: gbps, network: fourSpines, stretch: 2,
		contenders: bulk.by(striped, onRXD, onTCP),
		targets:    []target{atLeast("rxd-paths", 3).times("tcp")},
	}, benchCase{
		name: "fair-paths", title: "Four paths beside one CUBIC flow: 1 Gbit/s, 128 KB queue", metric: gbps, network: shortPath, stretch: 2,
		contenders: bulk.besideTCP(bulk).by(striped),
		targets:    []target{atMost("rxd-paths", 2).in(overOther)},
	},
		hole("hole-out", "The data's route begins to drop everything", func(s *testnet.Spines) *testnet.Host { return s.LeafA }),
		hole("hole-back", "The acks' route begins to drop everything", func(s *testnet.Spines) *testnet.Host { return s.LeafB }),
	)
}

// sweepSizes has a size on each side of every threshold: the express path, a
// record that is gathered, and a message that is sent unasked.
var sweepSizes = []int{small, 1 << 10, 1<<10 + 1, 8 << 10, 8<<10 + 1, 32 << 10, 64 << 10, 64<<10 + 1, 256 << 10, large, large + 1, 4 << 20, 16 << 20}

// sweepCases show a cliff as a rate that falls from one size to the next.
func sweepCases() []benchCase {
	var fetched, sent, echoed []benchCase
	for _, size := range sweepSizes {
		fetched = append(fetched, benchCase{
			name: fmt.Sprint("sweep-fetch-", size), title: fmt.Sprintf("One caller fetches replies of %d B", size),
			metric: gbps, deployment: unpinned, contenders: fetches(size).by(onRXD, onTCP),
		})
		window := min(smallStream.window, max(largeStream.window, largeStream.window*large/size))
		sent = append(sent, benchCase{
			name: fmt.Sprint("sweep-send-", size), title: fmt.Sprintf("Messages of %d B, one way", size),
			metric: gbps, contenders: messages(size, window).by(onRXD, onTCP),
		})
		echoed = append(echoed, benchCase{
			name: fmt.Sprint("sweep-echo-", size), title: fmt.Sprintf("One caller has %d B echoed", size),
			metric: opsPerSecond, deployment: unpinned,
			contenders: job{native: echoBytes, overConns: echoOverConns, size: size}.by(onStream, onRPC, onTCP),
		})
	}
	return group("sweep", slices.Concat(fetched, sent, echoed)...)
}
