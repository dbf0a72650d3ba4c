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
	echoes := func(j job) []contender { return []contender{j.as("rpc", "rxd-rpc"), j.as("grpc", "grpc-echo")} }
	chunks := job{Flows: 64}
	// With every caller busy, this is well under the mean time of a request.
	hurried := job{Flows: 64, Deadline: 10 * time.Millisecond}
	inTurns := func(j job) contender {
		j.Window = 2
		return j.as("rpc-turns", "rxd-chunks")
	}
	return group("package-rpc", benchCase{
		name: "rpc-1", title: "Package rpc: 64 B calls, one caller", metric: p50, deployment: &deployment{},
		contenders: echoes(job{Size: small, Flows: 1}),
	}, benchCase{
		name: "rpc-64", title: "Package rpc: 64 B calls, 64 callers", metric: opsPerSecond, deployment: &deployment{},
		contenders: echoes(job{Size: small, Flows: 64}),
		targets:    []target{atLeast("rpc", 5).times("grpc"), atMost("rpc", 2).in(allocs)},
	}, benchCase{
		name: "chunks", title: "A chunk server: 64 callers get and put 4 KiB to 4 MiB", metric: gbps, deployment: &deployment{},
		contenders: []contender{chunks.as("rpc", "rxd-chunks"), chunks.as("tcp", "tcp-chunks"), inTurns(chunks)},
		targets:    []target{atLeast("rpc", 0.8).times("tcp"), atMost("rpc", 1).times("tcp").in(p99)},
	}, benchCase{
		name: "chunks-deadline", title: "The same with deadlines of 10 ms, counting what is in time", metric: gbps, deployment: &deployment{},
		contenders: []contender{hurried.as("rpc", "rxd-chunks"), hurried.as("tcp", "tcp-chunks"), chunks.as("rpc-patient", "rxd-chunks"), inTurns(hurried)},
		targets:    []target{atLeast("rpc", 0.5).times("rpc-patient"), atLeast("rpc", 0.8).times("tcp")},
	})
}
