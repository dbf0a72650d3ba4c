package main

import (
	"time"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func (j job) among(crowd int) job { j.crowd = crowd; return j }

func scaleCases() []benchCase {
	crowded := func(name, title string, j job, crowd int) benchCase {
		return benchCase{
			name: name, title: title, metric: p50,
			contenders: []contender{{j, onRXD}, {j.among(crowd), onRXD.named("rxd-crowded")}},
			targets: []target{
				atLeast("rxd-crowded", float64(crowd)).in(peers), atMost("rxd-crowded", 4096).in(peerBytes),
				atMost("rxd-crowded", 1.1).times("rxd"),
			},
		}
	}
	simulated := job{native: pingSimulated, size: small, poll: true, alone: true}
	contexts := job{native: sendToContexts, size: small, window: smallStream.window, alone: true, spread: true}
	return group("scale",
		crowded("peers", "64 B round trip among 10,000 idle peers", polledPing, 10_000),
		crowded("peers-sim", "Work for a round trip among 100,000 simulated peers", simulated, 100_000),
		benchCase{
			name: "contexts", title: "64 B messages through one context and two, on shared memory", metric: opsPerSecond, network: oneHost,
			contenders: []contender{{contexts, onSHM.named("rxd-1")}, {contexts.withFlows(2), onSHM.named("rxd-2")}},
			targets:    []target{atLeast("rxd-2", 1.7).times("rxd-1")},
		})
}

func operationCases() []benchCase {
	matching := func(name, what string, waiting rxd.Kind) benchCase {
		j := job{native: matchAmong(waiting), size: 8, poll: true, alone: true}
		return benchCase{
			name: name, title: "Matching a tag among " + what, metric: nsPerOp, network: oneHost,
			contenders: []contender{{j.among(1), onRXD.named("rxd-1")}, {j.among(100_000), onRXD.named("rxd-100000")}},
			targets:    []target{atMost("rxd-100000", 2).times("rxd-1")},
		}
	}
	return group("ops", benchCase{
		name: "rma-ping", title: "8 B round trip: message, read, fetch-add", metric: p50,
		contenders: job{native: pingPolled, size: 8, window: 1, poll: true}.by(onRXD, byReads, byFetchAdds),
		targets: []target{
			atMost("rxd-read", 1.15).times("rxd"), atMost("rxd-fetch-add", 1.15).times("rxd"), noAllocs("rxd-fetch-add"),
		},
	}, benchCase{
		name: "rma-bw", title: "1 MiB messages, writes and reads", metric: gbps,
		contenders: largeStream.by(onRXD, byWrites, byReads),
		targets:    []target{atLeast("rxd-write", 0.95).times("rxd"), atLeast("rxd-read", 0.95).times("rxd")},
	}, matching("match-posted", "posted receives", rxd.OpRecv), matching("match-waiting", "waiting messages", rxd.OpSend))
}

func xdpCases() []benchCase {
	overXDP := transport{name: "udpx-xdp", program: sendBursts, config: onXDP.config, needsRoot: true}
	withoutGSO := transport{name: "udpx-nogso", program: sendBursts, config: rxd.Config{Driver: udpx.Sockets{NoGSO: true, NoGRO: true}}}
	return group("xdp", benchCase{
		name: "xdp-ping", title: "64 B round trip, AF_XDP in copy mode", metric: p50,
		contenders: polledPing.by(onXDP, onRXD),
		targets:    []target{atMost("rxd-xdp", 0.6).times("rxd"), noAllocs("rxd-xdp")},
	}, benchCase{
		name: "xdp-rate", title: "64 B datagrams, AF_XDP and sendmmsg without GSO", metric: opsPerSecond,
		contenders: smallStream.by(overXDP, withoutGSO, onUDP),
		targets:    []target{atLeast("udpx-xdp", 1.5).times("udp"), noAllocs("udpx-xdp")},
	}, benchCase{
		name: "xdp-bw", title: "1 MiB messages, AF_XDP in copy mode", metric: gbps,
		contenders: largeStream.by(onXDP, onRXD),
	}, benchCase{
		name: "xdp-bw-packet", title: "1 MiB messages, AF_XDP in copy mode, offloads off", metric: gbps, network: offloadsOff,
		contenders: largeStream.by(onXDP, onRXD),
		targets:    []target{atLeast("rxd-xdp", 1).times("rxd")},
	})
}

// libfabricCases keep one message in flight and give a mean, as fi_pingpong does.
func libfabricCases() []benchCase {
	ours := transport{name: "rxd", config: rxd.Config{Wire: rxd.Libfabric}}
	return group("libfabric", benchCase{
		name: "fi-ping", title: "64 B round trip on libfabric's wire", metric: mean,
		contenders: polledPing.by(ours, libfabricRXD),
		targets:    []target{atMost("rxd", 1).times("libfabric")},
	}, benchCase{
		name: "fi-bw", title: "1 MiB ping-pong on libfabric's wire", metric: gbps,
		contenders: job{native: pingPolled, size: large, poll: true}.by(ours, libfabricRXD),
		targets:    []target{atLeast("rxd", 3).times("libfabric")},
	})
}

func sealedCases() []benchCase {
	return group("sealed", benchCase{
		name: "open", title: "a new session and its first 64 B round trip", metric: p50,
		contenders: job{native: openSessions, overConns: openTLSConns, size: small}.by(certified, onTCP.named("tcp-tls"), sealed, onRXD),
	}, benchCase{
		name: "sealed-ping", title: "64 B round trip, encrypted", metric: p50,
		contenders: append(polledPing.by(sealed, certified, onRXD), contender{blockingPing, onQUIC}),
		targets:    []target{atMost("rxd-sealed", 1.15).times("rxd"), noAllocs("rxd-sealed"), noAllocs("rxd-tls")},
	}, benchCase{
		name: "sealed-bw", title: "1 MiB messages, encrypted", metric: gbps,
		contenders: largeStream.by(sealed, certified, onQUIC),
		targets:    []target{atLeast("rxd-sealed", 2.5).times("quic-go")},
	})
}

func shmCases() []benchCase {
	return group("shm", benchCase{
		name: "shm-ping", title: "64 B round trip within a host", metric: p50, network: oneHost,
		contenders: polledPing.by(onSHM, onRXD, libfabricSHM),
		targets:    []target{atMost("rxd-shm", 0.25).times("rxd"), atMost("rxd-shm", 2.5).times("libfabric")},
	}, benchCase{
		name: "shm-bw", title: "1 MiB messages within a host", metric: gbps, network: oneHost,
		contenders: largeStream.by(onSHM, onRXD, libfabricSHM),
		targets:    []target{atLeast("rxd-shm", 1.5).times("rxd"), atLeast("rxd-shm", 1).times("libfabric")},
	})
}

func railCases() []benchCase {
	return group("mrail", benchCase{
		name: "rails", title: "Two rails of 1 Gbit/s", metric: gbps, network: func(t *trial) { t.rails(1e9, 1e9) },
		contenders: []contender{{messages(large, 8), onRails}, {largeStream, onTCP}},
		targets:    []target{atLeast("rxd-rails", 1.8)},
	}, benchCase{
		name: "rails-uneven", title: "Rails of 1 and 0.25 Gbit/s", metric: gbps, network: func(t *trial) { t.rails(1e9, 0.25e9) },
		contenders: messages(large, 8).by(onRails),
		targets:    []target{atLeast("rxd-rails", 1.1)},
	}, benchCase{
		name: "rails-cut", title: "The first of two rails is cut mid-transfer", metric: stall, network: cutRail,
		contenders: messages(256<<10, 8).by(onRails), // Smaller messages show a stall to within a few milliseconds.
		targets:    []target{atMost("rxd-rails", 50)},
	})
}

func unorderedCases() []benchCase {
	const twoMilliseconds = 2000
	both := []rxd.Kind{rxd.OpWrite, rxd.OpRead}
	return group("unordered", benchCase{
		name: "heartbeat", title: "A 64 B send beside 256 MiB writes or reads", metric: p99, stretch: 2,
		contenders: job{native: onMemory(sendHeartbeats), size: 256 << 20, window: 1, gap: time.Millisecond}.by(
			transport{name: "rxd-write", accesses: writes, flags: rxd.Unordered},
			transport{name: "rxd-read", accesses: reads, flags: rxd.Unordered},
			transport{name: "rxd-write-ordered", accesses: writes}),
		targets: []target{atMost("rxd-write", twoMilliseconds), atMost("rxd-read", twoMilliseconds)},
	}, benchCase{
		name: "mix", title: "64 reads and writes of 8 KiB at a time, 10 ms round trip", metric: opsPerSecond,
		network: bottleneck(1e9, 1_250_000, 10*time.Millisecond),
		contenders: job{native: onMemory(mixAccesses), size: 8 << 10, window: 64}.by(
			transport{name: "rxd-mix", accesses: both, flags: rxd.Unordered},
			transport{name: "rxd-writes", accesses: writes},
			transport{name: "rxd-mix-ordered", accesses: both}),
		targets: []target{atLeast("rxd-mix", 0.9).times("rxd-writes")},
	})
}
