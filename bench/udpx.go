package main

import "github.com/udpfab/udpfab/udpx"

// sendBursts sends small datagrams one way with the burst calls, as fast as it can.
func sendBursts(p *process) {
	ep := must(udpx.Open(udpx.Config{Addr: p.config.Addr, Driver: p.config.Driver, Burst: &udpx.BurstConfig{}}))
	p.greetWith(ep.LocalAddr().Port())
	const batch = 64
	if p.Server {
		pkts := make([]udpx.Packet, batch)
		repeat(func() {
			bytes := 0
			for _, pkt := range pkts[:must(ep.RecvBurst(pkts))] {
				bytes += len(pkt.Data)
			}
			p.count(bytes/p.size, bytes)
		})
		return
	}

	route, msg := udpx.Route{Peer: p.Peer.Addr}, payload(p.size)
	failed := func(f udpx.Failure) { fail(f.Err) }
	repeat(func() {
		queued := 0
		for queued < batch {
			room := ep.Reserve(&route, p.size)
			if room == nil {
				break
			}
			used := 0
			for ; used < len(room) && queued < batch; queued++ {
				used += copy(room[used:], msg)
			}
			ep.Commit(udpx.Train{Len: used})
		}
		ep.Flush(failed)
		p.count(queued, queued*p.size)
	})
}
