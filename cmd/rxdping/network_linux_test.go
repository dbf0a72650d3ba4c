package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A job is a command that runs as a process in a host.
type job struct {
	outcome
	cmd     *exec.Cmd
	process *testnet.Process
	errors  bytes.Buffer
}

func startIn(t *testing.T, h *testnet.Host, args ...string) *job {
	return startCommand(t, h, rxdping.Command(splitArgs(args)...))
}

func startCommand(t *testing.T, h *testnet.Host, cmd *exec.Cmd) *job {
	j := &job{outcome: outcome{t: t, args: cmd.Args[1:]}, cmd: cmd}
	// The race detector would otherwise sleep for a second at each exit.
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "GORACE=atexit_sleep_ms=0"), &j.errors
	j.process = h.Start(cmd)
	return j
}

// until reads the output as far as a line that has the text.
func (j *job) until(text string) *job {
	j.t.Helper()
	for {
		line := j.process.ReadLine()
		j.stdout += line + "\n"
		if strings.Contains(line, text) {
			return j
		}
	}
}

func (j *job) interrupt() outcome {
	if err := j.cmd.Process.Signal(os.Interrupt); err != nil {
		j.t.Fatal(err)
	}
	return j.wait()
}

func (j *job) wait() outcome {
	j.t.Helper()
	for {
		line, err := j.process.ReadLineWithin(time.Minute)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			j.fail("%v", err)
		}
		j.stdout += line + "\n"
	}
	_ = j.process.Wait() // the exit code says it
	j.code, j.stderr = j.cmd.ProcessState.ExitCode(), j.errors.String()
	return j.outcome
}

func runIn(t *testing.T, h *testnet.Host, args ...string) outcome {
	t.Helper()
	return startIn(t, h, args...).wait()
}

func TestBetweenHosts(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: true})
	server := startIn(t, p.B, "serve").until("listening on")
	second, _ := p.B.AddAddrs()
	for _, host := range []string{p.B.IPv4.String(), second.String(), p.B.IPv6.String(), fmt.Sprintf("[%v]:7471", p.B.IPv6)} {
		runIn(t, p.A, host, "-c 1").want(0, "1 received")
		runIn(t, p.A, host, "-c 1 --dgram").want(0, "1 received")
	}
	runIn(t, p.B, "-c 1 ::1").want(0, "[::1]:7471")
	runIn(t, p.B, "-c 1 0.0.0.0:7471").want(0, "127.0.0.1:7471")
	runIn(t, p.A, "fe80::1").want(exitLocal, "%eth0")
	runIn(t, p.A, "-W 0.2 198.51.100.1").want(exitPeer, "no answer") // it has no route there
	runIn(t, p.A, "sever").want(exitLocal, `"rxdping serve"`)

	host := p.B.IPv4.String()
	loss := p.Loss(0.05)
	s := runIn(t, p.A, "bw -t 0.2 -s 64k --bidir --verify --json", host).want(0).summary("retransmits", "forward_gbit_per_s", "reverse_gbit_per_s")
	if s["sent"] != s["received"] || object(s["server"].(map[string]any)).number("retransmits") == 0 {
		t.Errorf("summary %v", s)
	}
	loss.Remove()

	for _, command := range []string{"ping -i 0.01", "bw -t 1h -i 0.05", "rate -t 1h -i 0.05 --dgram"} {
		startIn(t, p.A, command, "--json", host).until("retransmits").interrupt().want(0).summary("sent", "received")
	}
	startIn(t, p.A, "lat -t 0.3", host).until("64 B").interrupt().want(0, "resends")

	// The server outlives a client that is killed, and a client notices a server that is.
	startIn(t, p.A, "bw -t 1h -i 0.05 -s 64k", host).until("0.00-").process.Kill()
	runIn(t, p.A, "-c 1", host).want(0)
	server.interrupt().want(0, "bidir, send of 64 KiB", "tests")
	server = startIn(t, p.B, "serve").until("listening on")
	client := startIn(t, p.A, "bw -t 1h -i 0.05 -W 1 --json", host).until("interval")
	server.process.Kill()
	client.wait().want(exitPeer, "unreachable").summary("sent")
}

func TestRails(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Rails: 2})
	startIn(t, p.B, "serve --rails eth0,eth1").until("listening on")
	s := runIn(t, p.A, "bw -t 0.3 --verify --json --rails", "eth0,"+p.A.NICs[1].IPv4.String(), p.B.IPv4.String()).want(0).summary()
	if paths, _ := s["paths"].([]any); s["link"] != "mrail" || len(paths) != 2 {
		t.Errorf("summary %v", s)
	}
}

func TestSharedMemory(t *testing.T) {
	h := testnet.NewHost(t)
	startIn(t, h, "serve --link shm").until("listening on")
	startIn(t, h, "serve 7472").until("listening on")
	for _, command := range []string{"lat -s 64 -c 10", "lat -s 64 -c 10 --dgram", "bw -t 0.05 --verify"} {
		s := runIn(t, h, command, "--link shm --json 127.0.0.1").want(0).summary()
		if s["link"] != "shm" || object(s["link_counters"].(map[string]any)).number("shm_tx_packets") == 0 {
			t.Errorf("summary %v", s)
		}
	}
	runIn(t, h, "--link shm -W 0.2 127.0.0.1:7472").want(exitPeer, "--link shm too")
}

func TestInterfacesAndXDP(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{NoTxChecksum: true, MTU: 1400})
	nics := runIn(t, p.A, "info --json eth0").want(0).objects("interface")
	if len(nics) != 1 || nics[0]["link"] != "sockets" || nics[0]["mtu"] != 1400.0 || nics[0].number("recv_buffer_bytes") == 0 {
		t.Errorf("interfaces %v", nics)
	}
	runIn(t, p.A, "info").want(0, "lo: up", "eth0: up, MTU 1400", "granted", "to tune")

	host := p.B.IPv4.String()
	server := startIn(t, p.B, "serve -I eth0").until("listening on")
	if s := runIn(t, p.A, "-c 1 -I eth0 --json", host).want(0).summary(); s["link"] != "sockets" || s["link_fallback"] != nil { // It has not tried AF_XDP.
		t.Errorf("summary %v", s)
	}
	runIn(t, p.A, "-c 1 -I eth0 --link xdp-zerocopy", host).want(exitLocal, "afxdp")
	server.interrupt().want(0)

	testnet.NeedRoot(t)
	startIn(t, p.B, "serve -I eth0 --link xdp").until("listening on")
	for _, command := range []string{"bw -t 0.05 --verify", "rate -t 0.05 --dgram --verify"} {
		s := runIn(t, p.A, command, "-I eth0 --link xdp-copy --json", host).want(0).summary("received")
		if s["link"] != "xdp-copy" || s["server"].(map[string]any)["link"] != "xdp-copy" {
			t.Errorf("summary %v", s)
		}
	}
}

func TestPingpongWithLibfabric(t *testing.T) {
	program := testnet.NeedProgram(t, "fi_pingpong")
	p := testnet.NewPair(t, testnet.Config{})
	for _, mode := range []string{"-p udp -e dgram -c", "-p udp;ofi_rxd -e rdm -m tagged -c -S 4096"} {
		server := startIn(t, p.B, "pingpong -d eth0", mode).until("listening on")
		startCommand(t, p.A, exec.Command(program, splitArgs([]string{"-d eth0", mode, p.B.IPv4.String()})...)).wait().want(0)
		server.wait().want(0, "usec/xfer")
	}
}

func TestPingpongNamesALoopbackPeer(t *testing.T) {
	program := testnet.NeedProgram(t, "fi_pingpong")
	p := testnet.NewPair(t, testnet.Config{})
	server := exec.Command(program, "-p", "udp", "-e", "dgram")
	server.Env = append(server.Environ(), "FI_UDP_IFACE=lo")
	startCommand(t, p.B, server)
	o := runIn(t, p.A, "pingpong", p.B.IPv4.String())
	// fi_pingpong does not say when it is listening.
	for tries := 0; tries < 100 && strings.Contains(o.stderr, "refused"); tries++ {
		time.Sleep(50 * time.Millisecond)
		o = runIn(t, p.A, "pingpong", p.B.IPv4.String())
	}
	o.want(exitPeer, "has bound the loopback address")
}

func TestColourOnATerminal(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		testnet.Skip(t, "no pseudo-terminal: %v", err)
	}
	defer terminal.Close()
	t.Setenv("TERM", "xterm")
	for noColour, want := range map[string]string{"": "\x1b[31mlost\x1b[0m", "1": "lost"} {
		t.Setenv("NO_COLOR", noColour)
		if got := newPrinter(terminal, terminal).paint(red, "lost"); got != want {
			t.Errorf("with NO_COLOR=%s: %q", noColour, got)
		}
	}
}
