package main

import "time"

// as has a transport do the job, under another name. Those on TCP get CUBIC.
func (j job) as(name, transport string) contender {
	k := j.by(transport).named(name)
	if !k.ours() {
		k.job.Variant = "cubic"
	}
	return k
}

func rpcCases() []benchCase {
	echoes := func(j job) []contender {
		return []contender{j.as("rpc", "rxd-rpc"), j.as("rpc-protobuf", "rxd-protobuf"), j.as("lean-tcp", "lean-tcp"), j.as("grpc", "grpc-echo")}
	}
	timesLean := func(ratio float64) target { return atLeast("rpc-protobuf", ratio).times("lean-tcp").in(opsPerSecond) }
	chunks := job{Flows: 64}
	// With every caller busy, this is well under the mean time of a request.
	hurried := job{Flows: 64, Deadline: 10 * time.Millisecond}
	inTurns := func(j job) contender {
		j.Window = 2
		return j.as("rpc-turns", "rxd-chunks")
	}
	return append(group("package-rpc", benchCase{
		name: "rpc-1", title: "Package rpc: 64 B calls, one caller", metric: p50, deployment: &deployment{},
		contenders: echoes(job{Size: small, Flows: 1}),
		targets:    []target{timesLean(2), timesLean(3).asGoal()},
	}, benchCase{
		name: "rpc-64", title: "Package rpc: 64 B calls, 64 callers", metric: opsPerSecond, deployment: &deployment{},
		contenders: echoes(job{Size: small, Flows: 64}),
		targets:    []target{atLeast("rpc", 5).times("grpc"), atMost("rpc", 2).in(allocs), timesLean(1.2), timesLean(2).asGoal()},
	}, benchCase{
		name: "chunks", title: "A chunk server: 64 callers get and put 4 KiB to 4 MiB", metric: gbps, deployment: &deployment{},
		contenders: []contender{chunks.as("rpc", "rxd-chunks"), chunks.as("tcp", "tcp-chunks"), inTurns(chunks)},
		targets:    []target{atLeast("rpc", 0.8).times("tcp"), atMost("rpc", 1).times("tcp").in(p99)},
	}, benchCase{
		name: "chunks-deadline", title: "The same with deadlines of 10 ms, counting what is in time", metric: gbps, deployment: &deployment{},
		contenders: []contender{hurried.as("rpc", "rxd-chunks"), hurried.as("tcp", "tcp-chunks"), chunks.as("rpc-patient", "rxd-chunks"), inTurns(hurried)},
		targets:    []target{atLeast("rpc", 0.5).times("rpc-patient"), atLeast("rpc", 0.8).times("tcp")},
	}), grpcfabCases()...)
}

func grpcfabCases() []benchCase {
	both := func(j job) []contender { return []contender{j.as("grpcfab", "rxd-grpcfab"), j.as("grpc", "grpc-echo")} }
	rate := func(name, title string, j job, least, goal float64) benchCase {
		return benchCase{
			name: name, title: "gRPC's generated code: " + title, metric: opsPerSecond, deployment: &deployment{}, contenders: both(j),
			targets: []target{atLeast("grpcfab", least).times("grpc"), atLeast("grpcfab", goal).times("grpc").asGoal()},
		}
	}
	return group("grpcfab",
		rate("fab-1", "64 B calls, one caller", job{Size: small}, 3, 5),
		rate("fab-64", "64 B calls, 64 callers", job{Size: small, Flows: 64}, 3.5, 6),
		rate("fab-tls-1", "one caller, with certificates", job{Size: small, Certified: true}, 2.5, 4),
		rate("fab-tls-64", "64 callers, with certificates", job{Size: small, Flows: 64, Certified: true}, 2.5, 4),
		rate("fab-large", "8 callers fetch 1 MiB replies", job{Size: small, Reply: large, Flows: 8}, 1.3, 2),
		rate("fab-stream", "a stream of 64 B messages", job{Size: small, Pattern: stream}, 1.5, 3),
		benchCase{
			name: "fab-loss1", title: "gRPC's generated code: one caller, 1% loss each way", metric: p99, deployment: &deployment{},
			network: lossy(1), stretch: 2, contenders: both(job{Size: small}),
			targets: []target{atMost("grpcfab", 0.01).times("grpc"), atMost("grpcfab", 0.002).times("grpc").asGoal()},
		})
}
