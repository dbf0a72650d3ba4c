package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

func TestDemo(t *testing.T) {
	t.Parallel()
	invoke(t, "demo").want(0, "seq=5", "full round trips", "p99.9 µs", "all verified", "Gbit/s", "needless", "socket drops", "limited by").fits()
}

func TestDemoWithLoss(t *testing.T) {
	t.Parallel()
	s := invoke(t, "demo --loss 5% --json").want(0).summary("sent", "retransmits", "rtt_p50_us", "rtt_p99_us", "gbit_per_s", "msgs_per_s", "packets")
	if s["received"] != s["sent"] || s["link"] == nil || s.number("retransmits") <= s.number("needless_retransmits") {
		t.Errorf("summary %v", s)
	}
	invoke(t, "demo --loss 100%").want(exitPeer, "no answer")
}

func TestClientCommands(t *testing.T) {
	t.Parallel()
	addr, wait := background(t, "serve 127.0.0.1:0")
	_, port, _ := net.SplitHostPort(addr)

	invoke(t, "localhost:"+port, "-c2 -i 0.01 -s 1K").want(0, "1024 bytes from "+addr+": seq=2", "2 sent, 2 received", "p50")
	if o := invoke(t, "ping -qf -c 1e2", addr).want(0, "100 sent, 100 received"); strings.Contains(o.stdout, "seq=") {
		o.fail("it was not quiet")
	}
	if o := invoke(t, "-w 5 -c 3 -i 10ms --dgram --json", addr).want(0); len(o.objects("reply")) < 3 {
		o.fail("want 3 replies")
	}
	invoke(t, "-w 1 -c 1000", addr).want(exitPeer, "deadline")
	invoke(t, "lat -s 64k -c 20 --verify", addr).want(0, "64 KiB", "up to µs", "#", "20 sent, 20 received, all verified")
	invoke(t, "bw -t 0.1 -i 0.05 --bidir", addr).want(0, "0.00-", "from server", "limited by", "% of the", "rxdping "+diag.Version()).fits()

	for _, how := range []string{"--op send", "--op tagged", "--op write", "--op read", "--op atomic", "--dgram"} {
		o := invoke(t, "lat -c 5 --verify --json", how, addr).want(0)
		o.summary("rtt_p50_us", "rtt_p99_us")
		for _, row := range o.objects("latency") {
			if row.number("received") == 0 || row.number("rtt_min_us") > row.number("rtt_p50_us") || row["retransmits"] == nil {
				o.fail("row %v", row)
			}
		}
		for _, command := range []string{"bw", "rate"} {
			o := invoke(t, command, "-t 30ms -i 10ms --verify --json", how, addr).want(0)
			s, stream := o.summary("sent", "received", "gbit_per_s", "msgs_per_s"), o.objects("stream")[0]
			if bits := 8 * s.number("bytes") / stream.number("to_s") / 1e9 / s.number("gbit_per_s"); bits < 0.99 || bits > 1.01 {
				o.fail("the rate does not follow from the bytes and the time")
			}
			unexplained := s["limited_by"] == nil && s.number("packets") > 100 // A busy machine may move too few to tell.
			if len(o.objects("interval")) == 0 || unexplained || s["drops"] == nil || s["server"] == nil {
				o.fail("something is missing")
			}
		}
	}
	if o := invoke(t, "bw -R -s 0,1k -t 10ms -i 0 --window 3 --json", addr).want(0); len(o.objects("stream")) != 2 || o.objects("interval") != nil {
		o.fail("want two streams and no interval")
	}

	server := wait(true).want(0)
	if s := server.summary("tests"); len(server.objects("test")) != int(s.number("tests")) {
		server.fail("want a line for each test")
	}
}

func TestUsageErrors(t *testing.T) {
	secret := newSecretFile(t)
	host := silentAddr(t)
	for _, c := range []struct {
		args []string
		want string
	}{
		{[]string{"-s 12q", host}, `-s/--size "12q": want a size in bytes, such as`},
		{[]string{"-s 1,2", host}, "rxdping lat"},
		{[]string{"lat -s 64,,1k", host}, "--size"},
		{[]string{"bw -s 2GiB", host}, "outside 0 to"},
		{[]string{"-c 0", host}, "-c/--count"},
		{[]string{"-c 1.5", host}, "whole number"},
		{[]string{"-i -1", host}, "200ms"},
		{[]string{"-W 0", host}, "--timeout"},
		{[]string{"bw -t NaN", host}, "--time"},
		{[]string{"bw -i 1us", host}, "--interval"},
		{[]string{"bw --window 1e6", host}, "--window"},
		{[]string{"bw -R --bidir", host}, "--bidir"},
		{[]string{"bw -R --dgram", host}, "--reverse"},
		{[]string{"--op fetch", host}, "send, tagged, write, read or atomic"},
		{[]string{"--op atomic -s 64", host}, "--size"},
		{[]string{"--dgram --op read", host}, "--dgram"},
		{[]string{"--dgram -s 8", host}, "16 to 65507"},
		{[]string{"--dgram --secret-file", secret, host}, "not encrypted"},
		{[]string{"--wire libfabric --secret-file", secret, host}, "no encryption"},
		{[]string{"--link xdp", host}, "-I eth0"},
		{[]string{"--link rdma", host}, "xdp-copy"},
		{[]string{"-I nosuch0", host}, `no interface is named "nosuch0"`},
		{[]string{"--rails nosuch0,nosuch1", host}, "--rails"},
		{[]string{"--rails a,,b", host}, "eth0,eth1"},
		{[]string{"--key-log", filepath.Join(t.TempDir(), "keys"), host}, "--secret-file"},
		{[]string{"--secret-file", "", host}, "--secret-file"},
		{[]string{"--secret-file", tempFile(t, "hunter2"), host}, "keygen"},
		{[]string{"--secret-file", secret, "--pcap", secret, host}, "overwritten"},
		{[]string{"--secret-file", tempFile(t, strings.Repeat("\n", maxTextFile+1)), host}, "over the limit"},
		{[]string{"--pcap", t.TempDir(), host}, "--pcap"},
		{[]string{"--pcap", "", host}, "--pcap"},
		{[]string{"-4 -6", host}, "-4 and -6"},
		{[]string{"-6", host}, "no IPv6"},
		{[]string{"--frobnicate", host}, "--help"},
		{[]string{silentName, host}, `did you mean "rxdping bw"`},
		{[]string{silentName, "-t 5", host}, `did you mean "rxdping bw"`},
		{[]string{"version"}, `"rxdping --version"`},
		{[]string{"bw -n 1M -t 1", host}, "-n and -t"},
		{[]string{"bw -n 1M -s 0", host}, "above 0"},
		{[]string{"bw -b 10MB", host}, "bits a second"},
		{[]string{"bw -b 1k -s 1M", host}, "lower -s"},
		{[]string{"bw -P 0", host}, "--parallel"},
		{[]string{host, "10.0.0.256"}, `host "10.0.0.256"`},
		{[]string{"--hosts", tempFile(t, "# none\n")}, "no host"},
		{[]string{"mesh", host}, "two hosts"},
		{[]string{"mesh -W 2m", host}, `--timeout "2m": outside 1ms to 1m0s`},
		{[]string{"mesh", host, silentAddr(t)}, "--secret-file"},
		{[]string{"mesh --secret-file", secret, host, strings.Replace(host, "127.0.0.1", "localhost", 1)}, "same server"},
		{[]string{"bw"}, "needs one host"},
		{[]string{"127.0.0.1:99999"}, "[::1]:7471"},
		{[]string{"\x1b[2J"}, `\x1b`},
		{[]string{"demo --loss 5"}, "5%"},
		{[]string{"demo --link xdp"}, "loopback"},
		{[]string{"serve", host}, "bind"},
		{[]string{"serve --max-memory 5", host}, "--max-memory"},
		{[]string{"info nosuch0"}, "nosuch0"},
		{[]string{"keygen more"}, "no arguments"},
		{[]string{"pingpong -s 127.0.0.1 -B 0 -e dgram -m tagged"}, "-e rdm"},
		{[]string{"pingpong -s 127.0.0.1 -B 0 -S 64k"}, "-S"},
		{[]string{"decode"}, "capture file"},
		{[]string{"decode", secret}, filepath.Base(secret)},
	} {
		if o := invoke(t, c.args...).want(exitLocal, c.want); o.stdout != "" || strings.Contains(o.stderr, "hunter2") {
			o.fail("want nothing on standard output, and no secret")
		}
		invoke(t, append(c.args, "--json")...).want(exitLocal, c.want).summary()
	}
	invoke(t).want(exitLocal, "Usage")
	invoke(t, "bw --help").want(0, "--reverse").fits()
	for _, command := range []string{"", "ping", "serve", "mesh", "lat", "demo", "info", "pingpong"} {
		invoke(t, strings.TrimSpace(command+" --help")).want(0).fits()
	}
	invoke(t, "--version").want(0, "rxdping "+diag.Version())
}

func TestSilentPeer(t *testing.T) {
	t.Parallel()
	addr := silentAddr(t)
	for _, command := range []string{"ping", "ping --dgram", "ping -w 0.5", "lat", "bw", "rate --dgram"} {
		invoke(t, command, "-W 0.2 --json", addr).want(exitPeer, "no answer", addr, `is "rxdping serve `).summary()
	}
}

func TestARefusalIsThePeers(t *testing.T) {
	invoke(t, "bw -s 8M", serveLoopback(t, "--max-memory 4M")).want(exitPeer, "refused", "--max-memory")
}

func TestATestHasALongestDuration(t *testing.T) {
	t.Parallel()
	addr := serveLoopback(t, "--max-time 1")
	invoke(t, "bw -t 2", addr).want(exitPeer, "refused", "--max-time")
	invoke(t, "bw -b 1k -s 64 -n 1G", addr).want(exitPeer, "it has run for 1s", "--max-time")
}

func TestWireMismatch(t *testing.T) {
	native, fabric := serveLoopback(t), serveLoopback(t, "--wire libfabric")
	invoke(t, "-c 1 --wire libfabric", fabric).want(0, "libfabric wire")
	invoke(t, "-c 1 --dgram", fabric).want(0)
	invoke(t, "-c 1", fabric).want(exitPeer, "other wire format")
	invoke(t, "-c 1 --wire libfabric", native).want(exitPeer, "wire")
}

func TestSecrets(t *testing.T) {
	t.Parallel()
	old, current, wrong := newSecretFile(t), newSecretFile(t), newSecretFile(t)
	addr, wait := background(t, "serve 127.0.0.1:0 --secret-file", current, "--secret-file", old)
	for _, secret := range []string{old, current} {
		if o := invoke(t, "-c 1 --secret-file", secret, addr).want(0, "encrypted"); o.stderr != "" {
			o.fail("want no warning")
		}
	}
	invoke(t, "-c 1 --secret-file", wrong, "--secret-file", old, addr).want(0)
	invoke(t, "-c 1 -W 2 --secret-file", wrong, addr).want(exitPeer, "secrets most likely differ")
	if o := invoke(t, "-c 1", addr).want(exitPeer, "requires a secret"); strings.Contains(o.stderr, "rxdping serve") {
		o.fail("a server that refuses is running")
	}
	invoke(t, "-c 1 -W 2 --secret-file", wrong, serveLoopback(t)).want(exitPeer, "has no secret")
	if runtime.GOOS != "windows" {
		if err := os.Chmod(old, 0o644); err != nil {
			t.Fatal(err)
		}
		invoke(t, "-c 1 --secret-file", old, addr).want(0, "other users can read")
	}
	if drops := wait(true).summary()["drops"].(map[string]any); drops["wrong_secret"] == nil {
		t.Errorf("the server's drops are %v", drops)
	}
}

func TestCaptureAndKeyLog(t *testing.T) {
	secret, pcap, keys := newSecretFile(t), filepath.Join(t.TempDir(), "run.pcapng"), filepath.Join(t.TempDir(), "keys")
	addr := serveLoopback(t, "--secret-file", secret)
	live := invoke(t, "-f -c 10 --json --secret-file", secret, "--pcap", pcap, "--key-log", keys, addr).want(0).summary("packets")
	opened := invoke(t, "decode --summary --json --key-log", keys, pcap).want(0).summary()
	// Ten pings and two control messages, each way.
	if opened["messages"] != 24.0 || opened["packets"] != live["packets"] {
		t.Errorf("decode found %v of the run %v", opened, live)
	}
	log, err := os.ReadFile(keys)
	if err != nil {
		t.Fatal(err)
	}
	wide := tempFile(t, inUTF16(binary.LittleEndian, "\ufeff"+strings.ReplaceAll(string(log), "\n", "\r\n")))
	if s := invoke(t, "decode --summary --json --key-log", wide, pcap).want(0).summary(); s["messages"] != 24.0 {
		t.Errorf("with the key log in UTF-16, decode found %v", s)
	}
}

func TestAWrongSecretIsTheOnlyFinding(t *testing.T) {
	t.Parallel()
	addr, pcap := serveLoopback(t, "--secret-file", newSecretFile(t)), filepath.Join(t.TempDir(), "run.pcapng")
	invoke(t, "-c 1 -W 2 --secret-file", newSecretFile(t), "--pcap", pcap, addr).want(exitPeer)
	if o := invoke(t, "decode --summary --json", pcap).want(0, `"refused"`); o.summary()["findings"] != 1.0 {
		o.fail("want one finding")
	}
}

func TestPingpong(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"-e dgram -S 1k", "-p udp;ofi_rxd -e rdm", "-m tagged -S 100"} {
		addr, wait := background(t, "pingpong -s 127.0.0.1 -B 0 -c -I 5", mode)
		host, port, _ := net.SplitHostPort(addr)
		invoke(t, "pingpong -c -I 5 -P", port, mode, host).want(0, "usec/xfer", "=5")
		wait(false).want(0).summary("sent", "received")
	}
	addr, wait := background(t, "pingpong -s 127.0.0.1 -B 0 -S 64 -c")
	host, port, _ := net.SplitHostPort(addr)
	invoke(t, "pingpong -s 127.0.0.1 -B", port).want(exitLocal, "bind")
	invoke(t, "pingpong -S 64 -W 1 -P", port, host).want(exitPeer)
	wait(false).want(exitPeer, "-c")
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestOutputThatCannotBeWritten(t *testing.T) {
	var stderr bytes.Buffer
	if code := run(t.Context(), []string{"keygen"}, fullDisk{}, &stderr); code != exitLocal || !strings.Contains(stderr.String(), "no space") {
		t.Errorf("exit code %d, %q", code, &stderr)
	}
}

func TestARefusedTestIsLoggedWithoutFigures(t *testing.T) {
	test := diag.Served{Mode: diag.Forward, Op: diag.Send, Size: 1 << 30}
	if got := describeTest(test); got != "forward, send of 1 GiB" {
		t.Errorf("refused: %q", got)
	}
	test.Seconds = 2
	if got := describeTest(test); got != "forward, send of 1 GiB, 2 s, 0 resends" {
		t.Errorf("run: %q", got)
	}
}
