package main

import "time"

// requestsBy has our side and TCP's run the program of requests.go.
func (j job) requestsBy() []contender {
	ours, theirs := j.by("rxd"), j.by("tcp")
	ours.job.Transport, theirs.job.Transport = "rxd-requests", "tcp-requests"
	return []contender{ours, theirs}
}

func deployedCases() []benchCase {
	oneCaller := job{Size: small}
	rate := func(name, title string, j job, d deployment, targets ...target) benchCase {
		return benchCase{name: name, title: title, metric: opsPerSecond, deployment: &d, contenders: j.requestsBy(), targets: targets}
	}
	timesTCP := func(ratio float64) target { return atLeast("rxd", ratio).times("tcp") }
	fetch := rate("fetch-8", "8 callers fetch 1 MiB replies", job{Size: small, Reply: large, Flows: 8}, deployment{},
		timesTCP(0.6), atLeast("rxd-wildcard", 0.6).times("tcp"), timesTCP(1).asGoal(), nearBareLoop("rxd"))
	fetch.contenders = append(fetch.contenders, fetch.contenders[0].via("wildcard"), fetch.contenders[0].job.by("bare-loop"))
	crowd := rate("fetch-60", "60 client processes fetch 256 KiB replies", job{Size: small, Reply: 256 << 10}, deployment{clients: 60},
		timesTCP(0.6), timesTCP(1).asGoal(), nearBareLoop("rxd"))
	crowd.contenders = append(crowd.contenders, crowd.contenders[0].job.by("bare-loop"))
	uploads := func(senders int) contender {
		return job{Pattern: stream, Size: 256 << 10, Window: 2, Flows: senders}.by("rxd").via("stock")
	}
	return group("deployed",
		rate("call", "64 B calls, one caller", oneCaller, deployment{}, timesTCP(1.3)),
		rate("call-one-core", "64 B calls, both processes on one core", oneCaller, deployment{oneCore: true}, timesTCP(0.9)),
		rate("call-busy", "64 B calls beside a busy loop on each core", oneCaller, deployment{busyLoops: true}, timesTCP(0.9)),
		rate("call-64", "64 B calls, 64 callers", job{Size: small, Flows: 64}, deployment{}, timesTCP(2.5)),
		benchCase{
			name: "call-light", title: "64 B calls, 1 ms apart", metric: p50, deployment: &deployment{},
			contenders: job{Size: small, Gap: time.Millisecond}.requestsBy(),
			targets:    []target{atMost("rxd", 1.2).times("tcp"), atMost("rxd", 1.4).times("tcp").in(cpuPerOp)},
		},
		crowd,
		fetch,
		benchCase{
			name: "incast-stock", title: "100 senders, with socket buffers of 208 KiB", metric: gbps, deployment: &deployment{},
			contenders: []contender{uploads(100), uploads(1).named("one-sender")},
			targets:    []target{atLeast("rxd-stock", 0.5).times("one-sender"), atLeast("rxd-stock", 0.9).times("one-sender").asGoal()},
		},
		rate("all-to-all", "64 B calls among 8 processes", oneCaller, deployment{members: 8}, timesTCP(0.8)),
		rate("all-to-all-1", "64 B calls among 8 processes, GOMAXPROCS 1", oneCaller, deployment{members: 8, procs: 1}, timesTCP(0.8)),
		rate("all-to-all-16", "64 B calls among 8 processes, GOMAXPROCS 16", oneCaller, deployment{members: 8, procs: 16}, timesTCP(0.8)),
		rate("call-quota", "64 B calls, each process limited to a quarter of a core", oneCaller, deployment{quota: 25}),
		rate("call-garbage", "64 B calls in programs that keep the collector busy", job{Size: small, Garbage: true}, deployment{}),
	)
}
