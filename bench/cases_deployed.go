package main

import (
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// fetches are small requests. Their replies are as small if reply is zero.
func fetches(reply int) job {
	return job{native: requestOverRXD, overConns: requestOverConns, size: small, reply: reply}
}

func deployedCases() []benchCase {
	calls, light, littered := fetches(0), fetches(0), fetches(0)
	light.gap, littered.garbage = time.Millisecond, true
	rate := func(name, title string, j job, d deployment, targets ...target) benchCase {
		return benchCase{name: name, title: title, metric: opsPerSecond, deployment: &d, contenders: j.by(onRXD, onTCP), targets: targets}
	}
	timesTCP := func(ratio float64) target { return atLeast("rxd", ratio).times("tcp") }
	// These are the buffers that Linux grants a user without privileges.
	stock := transport{name: "rxd-stock", config: rxd.Config{Driver: udpx.Sockets{RecvBuffer: 208 << 10, SendBuffer: 208 << 10}}}
	uploads := messages(256<<10, 2)
	return group("deployed",
		rate("call", "64 B calls, one caller", calls, deployment{}, timesTCP(1.3)),
		rate("call-one-core", "64 B calls, both processes on one core", calls, deployment{oneCore: true}, timesTCP(0.9)),
		rate("call-busy", "64 B calls beside a busy loop on each core", calls, deployment{busyLoops: true}, timesTCP(0.9)),
		rate("call-64", "64 B calls, 64 callers", calls.withFlows(64), deployment{}, timesTCP(2.5)),
		benchCase{
			name: "call-light", title: "64 B calls, 1 ms apart", metric: p50, deployment: unpinned,
			contenders: light.by(onRXD, onTCP),
			targets:    []target{atMost("rxd", 1.2).times("tcp"), atMost("rxd", 1.4).times("tcp").in(cpuPerOp)},
		}, benchCase{
			name: "fetch-60", title: "60 client processes fetch 256 KiB replies", metric: opsPerSecond, deployment: &deployment{clients: 60},
			contenders: fetches(256<<10).by(onRXD, onTCP, bareLoop),
			targets:    []target{timesTCP(0.6), timesTCP(1).asGoal(), nearBareLoop("rxd")},
		}, benchCase{
			name: "fetch-8", title: "8 callers fetch 1 MiB replies", metric: opsPerSecond, deployment: unpinned,
			contenders: fetches(large).withFlows(8).by(onRXD, onTCP, transport{name: "rxd-wildcard", wildcard: true}, bareLoop),
			targets:    []target{timesTCP(0.6), atLeast("rxd-wildcard", 0.6).times("tcp"), timesTCP(1).asGoal(), nearBareLoop("rxd")},
		}, benchCase{
			name: "incast-stock", title: "100 senders, with socket buffers of 208 KiB", metric: gbps, deployment: unpinned,
			contenders: []contender{{uploads.withFlows(100), stock}, {uploads, stock.named("one-sender")}},
			targets:    []target{atLeast("rxd-stock", 0.5).times("one-sender"), atLeast("rxd-stock", 0.9).times("one-sender").asGoal()},
		},
		rate("all-to-all", "64 B calls among 8 processes", calls, deployment{members: 8}, timesTCP(0.8)),
		rate("all-to-all-1", "64 B calls among 8 processes, GOMAXPROCS 1", calls, deployment{members: 8, procs: 1}, timesTCP(0.8)),
		rate("all-to-all-16", "64 B calls among 8 processes, GOMAXPROCS 16", calls, deployment{members: 8, procs: 16}, timesTCP(0.8)),
		rate("call-quota", "64 B calls, each process limited to a quarter of a core", calls, deployment{quota: 25}),
		rate("call-garbage", "64 B calls in programs that keep the collector busy", littered, deployment{}),
	)
}

func connCases() []benchCase {
	versusTCP := func(name, title, metric string, j job, goal target) benchCase {
		return benchCase{
			name: name, title: title, metric: metric, deployment: unpinned,
			contenders: j.by(onStream, onTCP), targets: []target{goal.times("tcp")},
		}
	}
	echoes, calls := job{overConns: echoOverConns, size: small}, job{overConns: echoGRPC, size: small}
	loss := versusTCP("grpc-loss1", "gRPC, one caller, 1% loss each way", p99, calls, atMost("stream", 0.02))
	loss.network, loss.stretch = lossy(1), 4
	return group("stream",
		versusTCP("echo", "A 64 B echo, one caller", opsPerSecond, echoes, atLeast("stream", 1.3)),
		versusTCP("echo-64", "A 64 B echo, 64 connections", opsPerSecond, echoes.withFlows(64), atLeast("stream", 2.5)),
		versusTCP("buffers", "A net.Buffers of 256 pieces of 512 B, then a reply", opsPerSecond,
			job{overConns: echoOverConns, size: 256 * 512, pieces: 256, reply: small}, atLeast("stream", 0.5)),
		versusTCP("grpc", "gRPC, one caller", p50, calls, atMost("stream", 0.9)),
		versusTCP("grpc-64", "gRPC, 64 callers", opsPerSecond, calls.withFlows(64), atLeast("stream", 1.1)),
		versusTCP("http-64", "net/http, 64 connections", opsPerSecond, job{overConns: getOverHTTP, size: small, flows: 64}, atLeast("stream", 1.3)),
		versusTCP("http-large", "net/http, 8 connections, 1 MiB replies", opsPerSecond,
			job{overConns: getOverHTTP, reply: large, flows: 8}, atLeast("stream", 0.55)),
		versusTCP("fasthttp-64", "fasthttp, 64 connections", opsPerSecond, job{overConns: getOverFastHTTP, size: small, flows: 64}, atLeast("stream", 2.9)),
		loss,
	)
}

func computingCases() []benchCase {
	return group("computing", benchCase{
		name: "upload-computing", title: "An upload to a server in which four goroutines compute", metric: gbps,
		deployment: &deployment{procs: 2}, stretch: 2,
		contenders: job{overConns: upload, size: 64 << 10, computing: 4}.by(onStream, onTCP),
		targets:    []target{atLeast("stream", 0.5).times("tcp")},
	}, benchCase{
		name: "overload", title: "Calls that end in time, at ten times the server's capacity", metric: opsPerSecond,
		deployment: &deployment{procs: 2}, stretch: 2,
		contenders: job{native: overloadRPC, overConns: overloadConn, deadline: 100 * time.Millisecond}.by(onRPC, onTCP),
		targets:    []target{atLeast("rpc", 0.9).times("tcp")},
	})
}

func collCases() []benchCase {
	ours := transport{name: "rxd-coll", selfTimed: (*trial).collAllReduce}
	mpi := transport{name: "open-mpi", rival: true, selfTimed: (*trial).mpiAllReduce}
	allReduce := func(name, title string, size int, loss, limit, goal float64) benchCase {
		return benchCase{
			name: name, title: "All-reduce of float32 by 4 ranks: " + title, metric: mean, deployment: unpinned,
			network: func(t *trial) {
				oneHost(t)
				if path := t.client.Loopback(testnet.Config{PerPacket: loss > 0}); loss > 0 {
					path.Loss(loss)
				}
			},
			contenders: job{native: timeAllReduce, size: size}.by(ours, mpi),
			targets:    []target{atMost("rxd-coll", limit).times("open-mpi"), atMost("rxd-coll", goal).times("open-mpi").asGoal()},
		}
	}
	return group("coll",
		allReduce("allreduce", "64 B", small, 0, 1, 0.5),
		allReduce("allreduce-large", "16 MiB", 16<<20, 0, 1.2, 0.7),
		allReduce("allreduce-loss", "16 MiB at 1% loss", 16<<20, 0.01, 0.25, 0.1),
	)
}

func rpcCases() []benchCase {
	echoes := func(callers int) []contender {
		return []contender{
			{job{native: echoBytes, size: small, flows: callers}, onRPC},
			{job{native: echoProtobuf, size: small, flows: callers}, onRPC.named("rpc-protobuf")},
			{job{overConns: echoLean, size: small, flows: callers}, onTCP.named("lean-tcp")},
			{job{overConns: echoGRPC, size: small, flows: callers}, onTCP.named("grpc")},
		}
	}
	timesLean := func(ratio float64) target { return atLeast("rpc-protobuf", ratio).times("lean-tcp").in(opsPerSecond) }
	chunks := job{native: moveChunksByRPC, overConns: moveChunksByTCP, flows: 64}
	hurried := chunks
	hurried.deadline = 10 * time.Millisecond // With every caller busy, this is well under the mean time of a request.
	return group("package-rpc", benchCase{
		name: "rpc-1", title: "Package rpc: 64 B calls, one caller", metric: p50, deployment: unpinned,
		contenders: echoes(1),
		targets:    []target{timesLean(2), timesLean(3).asGoal()},
	}, benchCase{
		name: "rpc-64", title: "Package rpc: 64 B calls, 64 callers", metric: opsPerSecond, deployment: unpinned,
		contenders: echoes(64),
		targets:    []target{atLeast("rpc", 5).times("grpc"), atMost("rpc", 2).in(allocs), timesLean(1.2), timesLean(2).asGoal()},
	}, benchCase{
		name: "chunks", title: "A chunk server: 64 callers get and put 4 KiB to 4 MiB", metric: gbps, deployment: unpinned,
		contenders: chunks.by(onRPC, onTCP),
		targets:    []target{atLeast("rpc", 0.8).times("tcp"), atMost("rpc", 1).times("tcp").in(p99)},
	}, benchCase{
		name: "chunks-deadline", title: "The same with deadlines of 10 ms, counting what is in time", metric: gbps, deployment: unpinned,
		contenders: append(hurried.by(onRPC, onTCP), contender{chunks, onRPC.named("rpc-patient")}),
		targets:    []target{atLeast("rpc", 0.5).times("rpc-patient"), atLeast("rpc", 0.8).times("tcp")},
	})
}

func grpcfabCases() []benchCase {
	plain := []transport{{name: "grpcfab", program: echoGRPCFab}, {name: "grpc", rival: true, conns: tcpCarrier, program: echoGRPC}}
	withTLS := []transport{plain[0], plain[1]}
	withTLS[0].certified, withTLS[1].certified = true, true
	rate := func(name, title string, j job, both []transport, least, goal float64) benchCase {
		return benchCase{
			name: name, title: "gRPC's generated code: " + title, metric: opsPerSecond, deployment: unpinned, contenders: j.by(both...),
			targets: []target{atLeast("grpcfab", least).times("grpc"), atLeast("grpcfab", goal).times("grpc").asGoal()},
		}
	}
	return group("grpcfab",
		rate("fab-1", "64 B calls, one caller", job{size: small}, plain, 3, 5),
		rate("fab-64", "64 B calls, 64 callers", job{size: small, flows: 64}, plain, 3.5, 6),
		rate("fab-tls-1", "one caller, with certificates", job{size: small}, withTLS, 2.5, 4),
		rate("fab-tls-64", "64 callers, with certificates", job{size: small, flows: 64}, withTLS, 2.5, 4),
		rate("fab-large", "8 callers fetch 1 MiB replies", job{size: small, reply: large, flows: 8}, plain, 1.3, 2),
		rate("fab-stream", "a stream of 64 B messages", job{size: small, oneWay: true}, plain, 1.5, 3),
		benchCase{
			name: "fab-loss1", title: "gRPC's generated code: one caller, 1% loss each way", metric: p99, deployment: unpinned,
			network: lossy(1), stretch: 2, contenders: job{size: small}.by(plain...),
			targets: []target{atMost("grpcfab", 0.01).times("grpc"), atMost("grpcfab", 0.002).times("grpc").asGoal()},
		})
}
