package main

import (
	"errors"
	"runtime"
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

// watchPeers charges all growth of the heap from now on to the endpoint's peers.
func (e *endpoint) watchPeers() {
	before := liveHeap()
	e.m.gauges = func() metrics {
		n := float64(e.Stats().Peers)
		return metrics{peers: n, peerBytes: (liveHeap() - before) / max(n, 1)}
	}
}

// runCrowd opens endpoints that make one round trip each and then stay, idle.
func runCrowd(j job, m *meter) error {
	buf := payload(j.Size)
	for range j.Crowd {
		e, err := openEndpoint(j, m, j.config())
		if err != nil {
			return err
		}
		if err := e.Send(background, e.peer, buf); err != nil {
			return err
		}
		if _, _, err := e.Recv(background, buf); err != nil {
			return err
		}
	}
	m.ready(greeting{})
	select {}
}

// runSimulated times the computing that a simulated round trip takes, at both
// ends together.
func runSimulated(j job, m *meter) error {
	n := sim.New(1)
	n.Faults.Delay = time.Microsecond // so that no session lapses, however long the run
	open := func(h *sim.Host) (*endpoint, error) {
		e, err := openEndpoint(j, m, rxd.Config{Driver: h})
		if err == nil {
			e.sim = n
		}
		return e, err
	}
	serverHost := n.NewHost()
	server, err := open(serverHost)
	if err != nil {
		return err
	}
	j.Peer.Addr = server.LocalAddr()
	msg, recv := payload(j.Size), receives(1, j.Size)
	trip := func(client *endpoint) error {
		if err := errors.Join(server.post(recv...), client.post(recv...), client.send(client.peer, msg)); err != nil {
			return err
		}
		request, err := server.nextMessage()
		if err != nil {
			return err
		}
		if err := server.send(request.Peer, msg); err != nil {
			return err
		}
		_, err = client.nextMessage()
		return err
	}

	if j.Crowd > 0 {
		server.watchPeers()
	}
	for range j.Crowd {
		host := n.NewHost()
		visitor, err := open(host)
		if err != nil {
			return err
		}
		if err := trip(visitor); err != nil {
			return err
		}
		// Once its ack is in, it vanishes without a goodbye. The server keeps
		// it as an idle peer, and the heap holds nothing else of it.
		n.Run(100 * time.Microsecond)
		n.Partition(host, serverHost)
		err = visitor.Close()
		n.Heal(host, serverHost)
		host.Remove()
		if err != nil {
			return err
		}
	}
	client, err := open(n.NewHost())
	if err != nil {
		return err
	}
	// The simulation belongs to this goroutine, so the gauges are read here.
	gauges := m.gauges()
	m.gauges = func() metrics { return gauges }
	m.ready(greeting{})
	return m.timeTrips(func() error { return trip(client) })
}

// runContexts gives each context of a scalable endpoint a sender, and each such
// pair a goroutine, so that n contexts need n cores and no more.
func runContexts(j job, m *meter) error {
	contexts, err := rxd.OpenContexts(j.config(), j.Flows)
	if err != nil {
		return err
	}
	j.Peer.Addr = contexts[0].LocalAddr()
	var senders []*endpoint
	for i, ep := range contexts {
		sender, err := openEndpoint(j, m, j.config())
		if err != nil {
			return err
		}
		sender.peer = sender.peer.WithContext(uint8(i))
		senders = append(senders, sender)
		receiver := *sender
		receiver.Endpoint = ep
		m.spawn(func() error { return pump(sender, &receiver) })
	}
	m.counters = func() metrics { return countersOf(senders...) }
	m.ready(greeting{})
	select {}
}

// pump moves a stream between two endpoints from one goroutine.
func pump(sender, receiver *endpoint) error {
	recvs, sends := receives(sender.Window, sender.Size), receives(sender.Window, sender.Size)
	for i := range sends {
		sends[i] = rxd.Op{Kind: rxd.OpSend, Peer: sender.peer, Buf: sends[0].Buf}
	}
	if err := errors.Join(receiver.post(recvs...), sender.post(sends...)); err != nil {
		return err
	}
	for again := make([]rxd.Op, 0, len(recvs)); ; again = again[:0] {
		entries, err := receiver.succeeded(receiver.RxCQ().Read(receiver.entries))
		if err != nil {
			return err
		}
		for i := range entries {
			again = append(again, recvs[entries[i].ID])
		}
		entries, err = sender.succeeded(sender.TxCQ().Read(sender.entries))
		if err != nil {
			return err
		}
		if err := errors.Join(receiver.post(again...), sender.post(sends[:len(entries)]...)); err != nil {
			return err
		}
		if len(again) > 0 {
			sender.m.count(len(again), len(again)*sender.Size)
		}
	}
}
