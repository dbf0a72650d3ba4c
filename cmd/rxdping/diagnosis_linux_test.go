package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/testnet"
)

// bottleneck returns two hosts with 10 Mbit/s between them, and B's server.
func bottleneck(t *testing.T, queue int) (*testnet.Pair, *job) {
	p := testnet.NewPair(t, testnet.Config{Middle: true, PerPacket: true, StaticNeighbours: true})
	p.Shape(testnet.Shape{Rate: 10e6, Queue: queue})
	return p, startIn(t, p.B, "serve").until("listening on")
}

// undisturbed returns the summary of a run from A. A busy machine may keep the
// server from running, which is a real outage, so it tries a few times.
func undisturbed(t *testing.T, p *testnet.Pair, args ...string) object {
	t.Helper()
	for tries := 1; ; tries++ {
		o := runIn(t, p.A, append(args, "--json")...).want(0)
		if s := o.summary("gbit_per_s"); s["outage_s"] == 0.0 {
			return s
		}
		if tries == 4 {
			o.fail("it reports an outage every time")
		}
	}
}

func TestABottleneckIsNamed(t *testing.T) {
	t.Parallel()
	p, _ := bottleneck(t, 0)
	for _, direction := range []string{"-i 0", "--reverse", "--op read", "--reverse --op read", "-P 2", "-b 100M"} {
		s := undisturbed(t, p, "bw -t 0.3 -s 64k --window 4", direction, p.B.IPv4.String())
		if s["limited_by"] != "window" || s.number("gbit_per_s") > 0.015 || s["resent_share"] == nil || s["ecn_marks"] != 0.0 {
			t.Errorf("%s: summary %v", direction, s)
		}
		if s.number("loaded_rtt_us") <= s.number("least_rtt_us") {
			t.Errorf("%s: the queue does not show in %v", direction, s)
		}
	}
}

func TestDatagramsMeetABottleneck(t *testing.T) {
	t.Parallel()
	for name, queue := range map[string]int{"drops": 32 << 10, "queues": 1 << 20} {
		p, _ := bottleneck(t, queue)
		s := undisturbed(t, p, "bw -t 0.5 --dgram", p.B.IPv4.String())
		if s["limited_by"] != "network" || (s["sent"] == s["received"]) != (name == "queues") {
			t.Errorf("a bottleneck that %s: summary %v", name, s)
		}
	}
}

func TestAnOutageIsNamed(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"-s 4k", "-s 4k --reverse", "--dgram"} {
		p, _ := bottleneck(t, 0)
		client := startIn(t, p.A, "bw -t 1h -i 0.1 -W 1m --window 16", how, p.B.IPv4.String()).until("0.00-")
		cut := p.From(p.A).Partition()
		for range 8 {
			client.until("outage")
		}
		cut.Remove()
		client.interrupt().want(0, "no answer came from the server for", "limited by    outage").fits()
	}
}

func TestAKilledServerIsNamed(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"-s 4k", "--dgram"} {
		p, server := bottleneck(t, 0)
		client := startIn(t, p.A, "bw -t 1h -i 0.1 -W 1 --json", how, p.B.IPv4.String()).until("interval")
		server.process.Kill()
		if o := client.wait().want(exitPeer); o.summary()["limited_by"] != "outage" || strings.Contains(o.stderr, "secret") {
			o.fail("want an outage")
		}
	}
}

// markCongestion sets ECN's congestion mark on the IPv4 datagrams that reach h.
func markCongestion(t *testing.T, h *testnet.Host) {
	const ecnBits, checksumOffset = 0x03, 10 // the bits end the header's first two bytes
	h.Do(func() {
		var conn nftables.Conn
		table := conn.AddTable(&nftables.Table{Name: "ecn", Family: nftables.TableFamilyIPv4})
		chain := conn.AddChain(&nftables.Chain{
			Name: "mark", Table: table, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
		})
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{unix.IPPROTO_UDP}},
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Len: 2},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 2, Mask: []byte{0xff, 0xff &^ ecnBits}, Xor: []byte{0, ecnBits}},
			&expr.Payload{
				OperationType: expr.PayloadWrite, SourceRegister: 1, Base: expr.PayloadBaseNetworkHeader, Len: 2,
				CsumType: expr.CsumTypeInet, CsumOffset: checksumOffset,
			},
		}})
		if err := conn.Flush(); err != nil {
			t.Error(err)
		}
	})
}

func TestECNIsNamed(t *testing.T) {
	testnet.NeedRoot(t) // A user namespace may not add the rule that rewrites headers.
	t.Parallel()
	p, _ := bottleneck(t, 0)
	markCongestion(t, p.A)
	markCongestion(t, p.B)
	for _, direction := range []string{"-i 0", "--reverse"} {
		s := undisturbed(t, p, "bw -t 0.2 -s 16k --window 4", direction, p.B.IPv4.String())
		signals, _ := s["congestion_signals"].([]any)
		if s["limited_by"] != "window" || !slices.Contains(signals, "ecn") || s.number("ecn_marks") == 0 {
			t.Errorf("%s: summary %v", direction, s)
		}
	}
	runIn(t, p.A, "bw -t 0.05 -s 16k --window 4", p.B.IPv4.String()).want(0, "ECN marks").fits()
}

func TestBothDirectionsAddUp(t *testing.T) {
	t.Parallel()
	p, _ := bottleneck(t, 0)
	p.From(p.B).Shape(testnet.Shape{Rate: 2e6})
	o := runIn(t, p.A, "bw --bidir -n 128k -s 16k --json", p.B.IPv4.String()).want(0)
	s := o.objects("stream")[0]
	s["seconds"] = s["to_s"]
	for _, prefix := range []string{"", "forward_", "reverse_"} {
		ratio := 8 * s.number(prefix+"bytes") / s.number(prefix+"seconds") / 1e9 / s.number(prefix+"gbit_per_s")
		if !(ratio > 0.999 && ratio < 1.001) {
			o.fail("%sgbit_per_s does not follow from its bytes and seconds", prefix)
		}
	}
}

func TestTheShareResent(t *testing.T) {
	t.Parallel()
	p := testnet.NewPair(t, testnet.Config{PerPacket: true, StaticNeighbours: true})
	startIn(t, p.B, "serve").until("listening on")
	p.From(p.B).Loss(0.05)
	s := runIn(t, p.A, "bw -R -n 4M --json", p.B.IPv4.String()).want(0).summary()
	if share := s.number("resent_share"); share < 0.03 || share > 0.15 {
		t.Errorf("at 5%% loss: summary %v", s)
	}
}

func TestServeLogsRefusalsAtOnce(t *testing.T) {
	t.Parallel()
	p := testnet.NewPair(t, testnet.Config{})
	server := startIn(t, p.B, "serve -q --secret-file", newSecretFile(t)).until("listening on")
	host := p.B.IPv4.String()
	runIn(t, p.A, host).want(exitPeer)
	server.until("refused: it has no secret")
	runIn(t, p.A, "--secret-file", newSecretFile(t), host).want(exitPeer)
	server.until("refused: it has another secret")
	lines := strings.Split(strings.TrimSpace(server.stdout), "\n")
	words := strings.Fields(lines[len(lines)-1])
	if _, err := time.Parse(time.RFC3339, words[0]); err != nil || !strings.HasPrefix(words[2], p.A.IPv4.String()) {
		server.fail("want the time, this host and the client")
	}
	if o := server.interrupt(); strings.Count(o.stdout, "refused:") != 2 {
		o.fail("want one line for each refused client")
	}
}

func TestMeshFindsOneWayLoss(t *testing.T) {
	t.Parallel()
	p := testnet.NewPair(t, testnet.Config{PerPacket: true, StaticNeighbours: true})
	secret := newSecretFile(t)
	hosts := []string{p.A.IPv4.String(), p.B.IPv4.String()}
	startIn(t, p.A, "serve --secret-file", secret).until("listening on")
	startIn(t, p.B, "serve --secret-file", secret).until("listening on")
	p.From(p.B).Loss(0.2)
	o := runIn(t, p.A, "mesh -c 150 -i 1ms -W 20 --json --secret-file", secret, hosts[0], hosts[1]).want(0)
	rows := o.objects("mesh")
	there, back := meshLink(rows, 0, 1), meshLink(rows, 1, 0)
	if back["state"] != "lossy" || back.number("loss") < 0.05 || back.number("loss") > 0.4 || there.number("loss") > back.number("loss")/2 {
		o.fail("want the loss from %s alone", hosts[1])
	}
	if bad := fmt.Sprint(o.summary()["bad_links"]); !strings.Contains(bad, "from:"+hosts[1]) {
		o.fail("the bad links are %s", bad)
	}
	runIn(t, p.A, "mesh --secret-file", secret, "127.0.0.1", hosts[1]).want(exitLocal, "loopback")
}

func TestTheLogSaysWhichEndRefused(t *testing.T) {
	t.Parallel()
	p := newPKI(t)
	p.issue("stale", ed25519Key, "ca", onLoopback, "-days -1")
	p.issue("fresh", ed25519Key, "ca", onLoopback, "")
	for _, c := range []struct{ server, client, want string }{
		{"stale", "fresh", "the client gave up: "},
		{"fresh", "stale", "refused: its certificate has expired"},
	} {
		h := testnet.NewHost(t)
		server := startIn(t, h, p.as(c.server, "serve 127.0.0.1")...).until("listening on")
		runIn(t, h, p.as(c.client, "-c 1 127.0.0.1")...).want(exitPeer)
		server.until(c.want)
	}
}

// meshOverBadPath runs a mesh from A, and returns the links from A and from B.
func meshOverBadPath(t *testing.T, cfg testnet.Config, spoil func(*testnet.Pair)) (fromA, fromB object) {
	p, secret := testnet.NewPair(t, cfg), newSecretFile(t)
	startIn(t, p.A, "serve --secret-file", secret).until("listening on")
	startIn(t, p.B, "serve --secret-file", secret).until("listening on")
	spoil(p)
	rows := runIn(t, p.A, "mesh -c 5 -W 10 --json --secret-file", secret, p.A.IPv4.String(), p.B.IPv4.String()).want(0).objects("mesh")
	return meshLink(rows, 0, 1), meshLink(rows, 1, 0)
}

func TestMeshFindsASmallMTU(t *testing.T) {
	t.Parallel()
	fromA, fromB := meshOverBadPath(t, testnet.Config{PerPacket: true, MTU: 1500}, func(p *testnet.Pair) { p.From(p.A).DropAbove(1300) })
	if fromA["state"] != "small_mtu" || fromA.number("max_payload") > 1272 || fromB["max_payload"] != 1472.0 {
		t.Errorf("from A %v, and from B %v", fromA, fromB)
	}
}

func TestMeshFindsASlowLink(t *testing.T) {
	t.Parallel()
	fromA, fromB := meshOverBadPath(t, testnet.Config{Middle: true}, func(p *testnet.Pair) { p.From(p.A).Shape(testnet.Shape{Rate: 8e6, Queue: 4 << 20}) })
	if fromA["state"] != "slow" || fromA.number("write_us") < 9e5 {
		t.Errorf("from A %v, and from B %v", fromA, fromB)
	}
}

func TestServeSaysWhenItIsOpenToAll(t *testing.T) {
	t.Parallel()
	h := testnet.NewHost(t)
	for args, open := range map[string]bool{"serve": true, "serve 127.0.0.1": false, "serve --secret-file " + newSecretFile(t): false} {
		o := startIn(t, h, args).until("listening on").interrupt().want(0)
		if strings.Contains(o.stdout+o.stderr, "anyone who can reach") != open {
			o.fail("want a warning only if it is open to all")
		}
	}
}

func TestPingDoesNotBlameSizesThatArrive(t *testing.T) {
	t.Parallel()
	p := testnet.NewPair(t, testnet.Config{PerPacket: true})
	startIn(t, p.B, "serve").until("listening on")
	p.From(p.A).DropAbove(1000)
	o := runIn(t, p.A, "-c 2 -i 0.1 -s 1400 -W 10 --json", p.B.IPv4.String()).want(0)
	var size int
	_, err := fmt.Sscanf(fmt.Sprint(o.summary()["paths"].([]any)[0].(map[string]any)["fallback"]), "packets of %d bytes do not arrive", &size)
	if err != nil || size <= 972 {
		o.fail("packets of up to 972 bytes arrive")
	}
}

func TestAServerThatFallsSilentIsNamed(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"-s 4k", "-s 4k --reverse", "--dgram"} {
		p, _ := bottleneck(t, 0)
		client := startIn(t, p.A, "bw -t 1h -i 0.1 -W 2 --json", how, p.B.IPv4.String()).until("interval")
		p.From(p.B).Partition()
		if o := client.wait().want(exitPeer); o.summary()["limited_by"] != "outage" {
			o.fail("want an outage")
		}
	}
}
