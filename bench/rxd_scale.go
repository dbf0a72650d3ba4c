package main

import (
	"runtime"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // the second empties every sync.Pool
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	return float64(mem.HeapAlloc)
}

// watchCrowd charges all growth of the heap from now on to the endpoint's peers, if the job has a crowd.
func (e *endpoint) watchCrowd() {
	if e.crowd == 0 {
		return
	}
	before := liveHeap()
	e.gauges = func() metrics {
		n := float64(e.Stats().Peers)
		return metrics{peers: n, peerBytes: (liveHeap() - before) / max(n, 1)}
	}
}

// openCrowd opens endpoints that make one round trip each and then stay, idle.
func openCrowd(p *process) {
	buf := payload(p.size)
	for range crowdPerProcess {
		p.openUnwatched(p.config).exchange(buf, buf)
	}
}

// pingSimulated times the computing that a simulated round trip takes, at both
// ends together.
func pingSimulated(p *process) {
	n := sim.New(1)
	n.Faults.Delay = time.Microsecond // so that no session lapses, however long the run
	open := func(h *sim.Host) *endpoint {
		e := p.openUnwatched(rxd.Config{Driver: h})
		e.sim = n
		return e
	}
	serverHost := n.NewHost()
	server := open(serverHost)
	p.Peer.Addr = server.LocalAddr()
	msg, recv := payload(p.size), receives(1, p.size)
	trip := func(client *endpoint) {
		server.post(recv...)
		client.post(recv...)
		client.send(client.peer, msg)
		server.send(server.nextMessage().Peer, msg)
		client.nextMessage()
	}

	server.watchCrowd()
	for range p.crowd {
		host := n.NewHost()
		visitor := open(host)
		trip(visitor)
		// Once its ack is in, it vanishes without a goodbye. The server keeps
		// it as an idle peer, and the heap holds nothing else of it.
		n.Run(100 * time.Microsecond)
		n.Partition(host, serverHost)
		check(visitor.Close())
		n.Heal(host, serverHost)
		host.Remove()
	}
	client := open(n.NewHost())
	// The simulation will belong to the timing goroutine, so the gauges are read here.
	gauges := p.gauges()
	p.gauges = func() metrics { return gauges }
	p.timeTrips(func() { trip(client) })
}

// sendToContexts gives each context of a scalable endpoint a sender, and each such
// pair a goroutine, so that n contexts need n cores and no more.
func sendToContexts(p *process) {
	contexts := must(rxd.OpenContexts(p.config, p.flows))
	p.Peer.Addr = contexts[0].LocalAddr()
	for i, ep := range contexts {
		sender := p.open()
		sender.peer = sender.peer.WithContext(uint8(i))
		receiver := *sender
		receiver.Endpoint = ep
		go pump(sender, &receiver)
	}
}

// pump moves a stream between two endpoints from one goroutine.
func pump(sender, receiver *endpoint) {
	recvs := receives(sender.window, sender.size)
	sends := slices.Repeat([]rxd.Op{{Kind: rxd.OpSend, Peer: sender.peer, Buf: payload(sender.size)}}, sender.window)
	receiver.post(recvs...)
	sender.post(sends...)
	for again := make([]rxd.Op, 0, len(recvs)); ; again = again[:0] {
		entries := receiver.succeeded(receiver.RxCQ().Read(receiver.entries))
		for i := range entries {
			again = append(again, recvs[entries[i].ID])
		}
		sent := sender.succeeded(sender.TxCQ().Read(sender.entries))
		receiver.post(again...)
		sender.post(sends[:len(sent)]...)
		if len(again) > 0 {
			sender.count(len(again), len(again)*sender.size)
		}
	}
}
