package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// The peers in this file are outside programs, which take a count and not a time.

func libfabric(name, provider string) transport {
	return transport{name: name, rival: true, meanOnly: true, selfTimed: func(t *trial) metrics { return t.fiPingpong(provider) }}
}

// fiPingpong runs libfabric's own benchmark. The count grows until a run fills most of the
// trial's duration. A shorter one would mostly time the provider's opening of its connection.
func (t *trial) fiPingpong(provider string) metrics {
	const controlPort = 47592
	path, size := testnet.NeedProgram(t, "fi_pingpong"), t.contender.size
	for count := max(4, min(2000, 4<<20/size)); ; {
		args := []string{"-p", provider, "-e", "rdm", "-S", strconv.Itoa(size), "-I", strconv.Itoa(count)}
		server, client := exec.Command(path, args...), exec.Command(path, append(args, t.addrOf(t.server).String())...)
		// The fields are: bytes #sent #ack total time MB/sec usec/xfer Mxfers/sec.
		trip := 2 * t.microseconds(t.runPair(server, client, controlPort)[6])
		if time.Duration(count)*trip >= t.duration*2/3 {
			return metrics{trips: float64(count), mean: trip.Seconds() * 1e6, gbps: 2 * 8 * float64(size) / 1e9 / trip.Seconds()}
		}
		count = max(count+1, int(t.duration/trip))
	}
}

// ucxPerftest runs UCX's own benchmark on TCP, with tagged messages. A short run
// first finds the count that fills the trial's duration.
func (t *trial) ucxPerftest() metrics {
	const firstPort = 13337
	size := t.contender.size
	_, each := t.ucxPerftestOnce(firstPort, max(16, min(2000, 32<<20/size)))
	typical, each := t.ucxPerftestOnce(firstPort+1, max(16, int(t.duration/each)))
	if t.contender.oneWay {
		return metrics{gbps: 8 * float64(size) / 1e9 / each.Seconds()}
	}
	return metrics{p50: 2 * typical.Seconds() * 1e6, mean: 2 * each.Seconds() * 1e6} // It reports half a round trip.
}

// ucxPerftestOnce returns the median and the mean time of a message.
func (t *trial) ucxPerftestOnce(controlPort, count int) (typical, each time.Duration) {
	path, test := testnet.NeedProgram(t, "ucx_perftest"), "tag_lat"
	if t.contender.oneWay {
		test = "tag_bw"
	}
	command := func(h *testnet.Host, args ...string) *exec.Cmd {
		cmd := withOwnSysfs(path, append(args, "-p", strconv.Itoa(controlPort))...)
		cmd.Env = append(cmd.Env, "UCX_TLS=tcp", "UCX_NET_DEVICES="+h.Name, "UCX_LOG_LEVEL=error")
		return cmd
	}
	client := command(t.client, t.server.IPv4.String(), "-f", "-v",
		"-t", test, "-s", strconv.Itoa(t.contender.size), "-n", strconv.Itoa(count), "-w", strconv.Itoa(count/3))
	// The fields are: iterations, median, recent and overall µs, and four rates.
	fields := t.runPair(command(t.server), client, controlPort)
	return t.microseconds(fields[1]), t.microseconds(fields[3])
}

// runPair runs a server and then a client, which prints a heading and a line of eight fields.
func (t *trial) runPair(serverCmd, clientCmd *exec.Cmd, controlPort int) []string {
	server := t.server.StartPinned(serverCore, serverCmd)
	t.awaitListener(controlPort)
	client := side{t.client.StartPinned(clientCore, clientCmd), clientRole}
	t.nextLine(client, patience+t.duration)
	line := t.nextLine(client, patience+t.duration)
	fields := strings.Fields(strings.ReplaceAll(line, ",", " "))
	if len(fields) != 8 {
		t.Fatalf("%s printed %q", t.contender.name, line)
	}
	awaitExit(client.Process)
	awaitExit(server)
	return fields
}

func (t *trial) microseconds(field string) time.Duration {
	d, err := time.ParseDuration(field + "us")
	if err != nil || d <= 0 {
		t.Fatalf("%s printed %q for a time", t.contender.name, field)
	}
	return d
}

// awaitExit lets a program tidy up its shared memory, but not hang over a lost last ack.
func awaitExit(p *testnet.Process) {
	limit := time.AfterFunc(time.Second, p.Kill)
	defer limit.Stop()
	_ = p.Wait()
}

// awaitListener looks rather than connects: the server takes only one connection.
func (t *trial) awaitListener(port int) {
	listening := fmt.Appendf(nil, ":%04X 00000000:0000 0A", port)
	for end := time.Now().Add(patience); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		var table []byte
		var err error
		t.server.Do(func() { table, err = os.ReadFile("/proc/thread-self/net/tcp") })
		t.check("list the listeners", err)
		if bytes.Contains(table, listening) {
			return
		}
	}
	t.Fatalf("%s never listened on port %d", t.contender.name, port)
}
