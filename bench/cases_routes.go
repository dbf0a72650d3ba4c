package main

import "github.com/udpfab/udpfab/internal/testnet"

// spines has so many equal routes between the hosts, each of the given rate.
func spines(count int, rate float64) network {
	return network{Config: testnet.Config{Rails: count}, spineRate: rate}
}

func routeCases() []benchCase {
	bulk := job{Pattern: stream, Size: 256 << 10, Window: 16}
	striped := bulk
	striped.Paths = 4
	besideCubic := striped.by("rxd").named("rxd-paths")
	besideCubic.beside = new(bulk.by("tcp").job)
	watched := job{Pattern: stream, Size: 64 << 10, Window: 4}.by("rxd").via("watched")
	hole := func(name, title string, leaf func(*testnet.Spines) *testnet.Host) benchCase {
		n := spines(4, 500e6)
		n.midwayOnSpines = func(s *testnet.Spines) { s.From(leaf(s)).Rail(s.Busiest(leaf(s))).Partition() }
		return benchCase{name: name, title: title, metric: stall, network: n, contenders: []contender{watched}, targets: []target{atMost(watched.name, 100)}}
	}
	downloads := job{Pattern: httpRequests, Reply: large, Flows: 16}
	onStream, onTCP := downloads.as("stream", "rxd-conns"), downloads.as("tcp", "tcp-conns")
	besideTCP := onStream
	besideTCP.beside = &onTCP.job
	return group("routes", benchCase{
		name: "spines-http", title: "net/http, 16 connections over four routes of 500 Mbit/s, 1 MiB replies", metric: gbps,
		network: spines(4, 500e6), stretch: 2, deployment: &deployment{},
		contenders: []contender{onStream, onTCP},
		targets:    []target{atLeast("stream", 0.8).times("tcp")},
	}, benchCase{
		name: "fair-http", title: "net/http, 16 connections beside 16 on TCP: one route of 1 Gbit/s", metric: gbps,
		network: spines(1, 1e9), stretch: 8, // A reply takes about a second.
		contenders: []contender{besideTCP},
		targets:    []target{atMost("stream", 1).in(overOther)},
	}, benchCase{
		name: "spines", title: "One transfer over four routes of 500 Mbit/s", metric: gbps, network: spines(4, 500e6), stretch: 2,
		contenders: []contender{striped.by("rxd").named("rxd-paths"), bulk.by("rxd"), bulk.by("tcp")},
		targets:    []target{atLeast("rxd-paths", 3).times("tcp")},
	}, benchCase{
		name: "fair-paths", title: "Four paths beside one CUBIC flow: 1 Gbit/s, 128 KB queue", metric: gbps,
		network: bottleneck(1e9, 128_000, 0), stretch: 2,
		contenders: []contender{besideCubic},
		targets:    []target{atMost("rxd-paths", 2).in(overOther)},
	},
		hole("hole-out", "The data's route begins to drop everything", func(s *testnet.Spines) *testnet.Host { return s.LeafA }),
		hole("hole-back", "The acks' route begins to drop everything", func(s *testnet.Spines) *testnet.Host { return s.LeafB }),
	)
}
