package main

import (
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

const tcpProvider = "tcp;ofi_rxm"

func libfabricOnTCP(size int, metric string) contender {
	return libfabric(tcpProvider, size, metric).named("libfabric-tcp")
}

// fiPingpong runs libfabric's own benchmark. It takes a count, not a time, so the
// count grows until a run fills most of the trial's duration. A shorter one would
// mostly time the provider's opening of its connection.
func (t *trial) fiPingpong() metrics {
	size := t.contender.job.Size
	if t.contender.job.Variant == tcpProvider {
		t.routeWithCubic()
	}
	count := max(4, min(2000, 4<<20/size))
	trip := t.fiPingpongOnce(count)
	for time.Duration(count)*trip < t.duration*2/3 {
		count = max(count+1, int(t.duration/trip))
		trip = t.fiPingpongOnce(count)
	}
	return metrics{
		trips: float64(count),
		mean:  trip.Seconds() * 1e6,
		gbps:  2 * 8 * float64(size) / 1e9 / trip.Seconds(),
	}
}

// fiPingpongOnce returns the mean round trip.
func (t *trial) fiPingpongOnce(count int) time.Duration {
	const controlPort = 47592
	path, j := testnet.NeedProgram(t, "fi_pingpong"), t.contender.job
	args := []string{"-p", j.Variant, "-e", "rdm", "-S", strconv.Itoa(j.Size), "-I", strconv.Itoa(count)}
	server := t.server.StartPinned(serverCore, exec.Command(path, args...))
	t.awaitListener(controlPort)
	addr := t.server.IPv4
	if t.benchCase.network.oneHost {
		addr = loopback
	}
	client := t.client.StartPinned(clientCore, exec.Command(path, append(args, addr.String())...))

	// A heading, and then: bytes #sent #ack total time MB/sec usec/xfer Mxfers/sec.
	line := t.secondLine(client, "fi_pingpong")
	fields := strings.Fields(line)
	if len(fields) != 8 {
		t.Fatalf("fi_pingpong printed %q", line)
	}
	awaitExits(client, server)
	return 2 * t.microseconds(fields[6])
}
