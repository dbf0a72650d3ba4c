package main

import "github.com/udpfab/udpfab/internal/testnet"

const jumboMTU = 9000

// overTLS is TCP's contender, with crypto/tls on each connection.
func (k contender) overTLS() contender {
	k.name, k.job.Sealed = "tls", true
	return k
}

// nearBareLoop holds a contender to what UDP sockets can do at all.
func nearBareLoop(who string) target { return atLeast(who, 0.9).times("bare-loop").asGoal() }

// bulkCases hold large transfers to what TCP gives on a clean link.
func bulkCases() []benchCase {
	access := func(p pattern) contender {
		return job{Pattern: p, Size: large, Window: largeStream.Window}.by("rxd").named("rxd-" + string(p))
	}
	ours := []contender{largeStream.by("rxd"), access(write), access(read)}
	var targets []target
	for _, k := range ours {
		targets = append(targets, atLeast(k.name, 0.85).times("tcp"), atLeast(k.name, 1).times("ucx"), nearBareLoop(k.name))
	}
	onNetwork := func(name, title string, cfg testnet.Config) benchCase {
		return benchCase{
			name: name, title: title, metric: gbps, network: network{Config: cfg},
			contenders: []contender{largeStream.by("rxd"), largeStream.by("tcp"), ucx(large, gbps)},
		}
	}

	sealed, fetch := largeStream, job{Size: small, Reply: large, Flows: 8, Sealed: true}.requestsBy()
	sealed.Sealed = true
	aheadOfTLS := []target{atLeast("rxd", 1).times("tls"), atLeast("rxd", 1.3).times("tls").asGoal()}

	return group("bulk", benchCase{
		name: "bulk-ops", title: "1 MiB messages, writes and reads, beside TCP", metric: gbps,
		contenders: append(ours, largeStream.by("tcp"), largeStream.by("bare-loop"), ucx(large, gbps), libfabricOnTCP(large, gbps)),
		targets:    append(targets, noAllocs("rxd"), atLeast("rxd", 1.2).times("tcp").asGoal()),
	},
		onNetwork("bulk-packet", "1 MiB messages beside TCP, offloads off", testnet.Config{PerPacket: true}),
		onNetwork("bulk-jumbo", "1 MiB messages beside TCP, MTU 9000", testnet.Config{MTU: jumboMTU}),
		benchCase{
			name: "bulk-sealed", title: "1 MiB messages, encrypted, beside TLS", metric: gbps,
			contenders: []contender{sealed.by("rxd"), largeStream.by("tcp").overTLS()}, targets: aheadOfTLS,
		},
		benchCase{
			name: "fetch-8-sealed", title: "8 callers fetch 1 MiB replies, encrypted", metric: opsPerSecond, deployment: &deployment{},
			contenders: []contender{fetch[0], fetch[1].overTLS()},
			targets:    []target{atLeast("rxd", 1.2).times("tls"), atLeast("rxd", 2).times("tls").asGoal()},
		},
	)
}
