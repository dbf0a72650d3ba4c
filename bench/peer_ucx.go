package main

import (
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// ucx is ucx_perftest on TCP. It times tagged round trips for the metric p50,
// and otherwise a stream of tagged messages.
func ucx(size int, metric string) contender {
	j := job{Transport: "ucx_perftest", Pattern: stream, Size: size}
	if metric == p50 {
		j.Pattern = ping
	}
	return contender{name: "ucx", metric: metric, job: j}
}

// ucxPerftest runs UCX's own benchmark. It takes a count, not a time, so a short
// run first finds the count that fills the trial's duration.
func (t *trial) ucxPerftest() metrics {
	const firstPort = 13337
	j := t.contender.job
	t.routeWithCubic()
	_, each := t.ucxPerftestOnce(firstPort, max(16, min(2000, 32<<20/j.Size)))
	count := max(16, int(t.duration/each))
	typical, each := t.ucxPerftestOnce(firstPort+1, count)
	if j.Pattern == ping { // It reports half a round trip.
		return metrics{p50: 2 * typical.Seconds() * 1e6, mean: 2 * each.Seconds() * 1e6}
	}
	return metrics{gbps: 8 * float64(j.Size) / 1e9 / each.Seconds()}
}

// ucxPerftestOnce returns the median and the mean time of a message.
func (t *trial) ucxPerftestOnce(controlPort, count int) (typical, each time.Duration) {
	path, j := testnet.NeedProgram(t, "ucx_perftest"), t.contender.job
	test := "tag_bw"
	if j.Pattern == ping {
		test = "tag_lat"
	}
	start := func(h *testnet.Host, core int, args ...string) *testnet.Process {
		cmd := withOwnSysfs(path, append(args, "-p", strconv.Itoa(controlPort))...)
		cmd.Env = append(cmd.Env, "UCX_TLS=tcp", "UCX_NET_DEVICES="+h.NICs[0].Name, "UCX_LOG_LEVEL=error")
		return h.StartPinned(core, cmd)
	}
	server := start(t.server, serverCore)
	t.awaitListener(controlPort)
	client := start(t.client, clientCore, t.server.IPv4.String(), "-f", "-v",
		"-t", test, "-s", strconv.Itoa(j.Size), "-n", strconv.Itoa(count), "-w", strconv.Itoa(count/3))

	// A heading, and then: iterations, median, recent and overall µs, and four rates.
	line := t.secondLine(client, "ucx_perftest")
	fields := strings.Split(line, ",")
	if len(fields) != 8 {
		t.Fatalf("ucx_perftest printed %q", line)
	}
	awaitExits(client, server)
	return t.microseconds(fields[1]), t.microseconds(fields[3])
}
