package rxd_test

import (
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// recoveryCases are the rows in which the network misleads the sender, or
// changes under it. Each has a goodput that it must reach.
func recoveryCases() []tableCase {
	const us, ms = time.Microsecond, time.Millisecond
	gigabit, slow := sim.Limit{Rate: 1e9, Queue: 256 << 10}, sim.Limit{Rate: 1e8, Queue: 256 << 10}
	markAll := func(r *tableRun) {
		r.Hook = func(d *sim.Datagram) bool {
			if d.ECN != udpx.NotECT {
				d.ECN = udpx.CE
			}
			return true
		}
	}
	return []tableCase{
		{name: "reroute/100us-50ms", rtt: 100 * us, limit: gigabit, depth: 384, before: reroute(50*ms, 0, 1200*ms), duration: 100 * ms, atLeast: 760},
		{name: "reroute/100us-1ms", rtt: 100 * us, limit: gigabit, before: reroute(ms, 0, 200*ms), duration: 100 * ms, atLeast: 760},
		{name: "reroute/jitter", rtt: 100 * us, limit: sim.Limit{Rate: 2e7, Queue: 256 << 10}, before: reroute(50*ms, 20*ms, 12*time.Second), duration: time.Second, atLeast: 16},
		{name: "small-first/loss-8%", rtt: 100 * us, limit: gigabit, faults: sim.Faults{Loss: 0.08}, backLoss: 0.08, first: smallMessages, duration: 100 * ms, atLeast: 700},
		{name: "small-first/loss-10%", rtt: 100 * us, limit: gigabit, faults: sim.Faults{Loss: 0.1}, backLoss: 0.1, first: smallMessages, duration: 100 * ms, atLeast: 700},
		{name: "small-first/loss-12%", rtt: 100 * us, limit: gigabit, faults: sim.Faults{Loss: 0.12}, backLoss: 0.12, first: smallMessages, duration: 100 * ms, atLeast: 700},
		{name: "libfabric/loss-0%", wire: rxd.Libfabric, rtt: 100 * us, limit: gigabit, duration: 100 * ms, atLeast: 800},
		{name: "libfabric/loss-20%", wire: rxd.Libfabric, rtt: 100 * us, limit: gigabit, faults: sim.Faults{Loss: 0.2}, backLoss: 0.2, first: smallMessages, duration: 100 * ms, atLeast: 200},
		{name: "libfabric/incast-8", wire: rxd.Libfabric, rtt: 100 * us, limit: gigabit, flows: 8, duration: 100 * ms, atLeast: 800},
		{name: "outage/100us", rtt: 100 * us, limit: gigabit, before: outage(100*ms, 50*ms, gigabit), duration: 100 * ms, atLeast: 550},
		{name: "outage/10ms", rtt: 10 * ms, limit: slow, before: outage(time.Second, 500*ms, sim.Limit{Rate: 1e7, Queue: 32 << 10}), duration: time.Second, atLeast: 5},
		{name: "idle/10ms", rtt: 10 * ms, limit: slow, before: idle(time.Second, sim.Limit{Rate: 1e7, Queue: 32 << 10}), duration: time.Second, atLeast: 8},
		{name: "all-marked/100us", rtt: 100 * us, limit: gigabit, first: markAll, duration: 200 * ms, atLeast: 800},
		{name: "all-marked/10ms", rtt: 10 * ms, limit: slow, first: markAll, duration: 2 * time.Second, atLeast: 70},
		{name: "asymmetric/10M", rtt: 100 * us, limit: sim.Limit{Rate: 1e7, Queue: 64 << 10, Burst: 3000}, backLimit: sim.Limit{Rate: 1e5, Queue: 2200, Burst: 1600}, duration: 6 * time.Second, atLeast: 8.6},
		{name: "asymmetric/100M", rtt: 100 * us, limit: slow, backLimit: sim.Limit{Rate: 1e6, Queue: 8 << 10, Burst: 1600}, duration: time.Second, atLeast: 86},
		{name: "asymmetric/20ms", rtt: 20 * ms, limit: slow, backLimit: sim.Limit{Rate: 1e6, Queue: 8 << 10}, duration: 2 * time.Second, atLeast: 80},
		{name: "incast/ecn", rtt: 100 * us, limit: sim.Limit{Rate: 1e9, Queue: 256 << 10, MarkAbove: 20 << 10}, flows: 64, duration: 200 * ms, atLeast: 800},
	}
}

// reroute changes the round trip of a busy session, and gives it time to adapt.
func reroute(rtt, jitter, adapt time.Duration) func(*tableRun) {
	return func(r *tableRun) {
		r.run(50 * time.Millisecond)
		r.Faults.Delay = rtt / 2
		r.way(0).Delay, r.way(0).Jitter, r.back(0).Delay = rtt/2, jitter, rtt/2
		r.run(adapt)
	}
}

// outage drops everything for a while, after which the bottleneck is another.
func outage(after, length time.Duration, then sim.Limit) func(*tableRun) {
	return func(r *tableRun) {
		r.run(after)
		r.Partition(r.senders[0].host, r.receiver.host)
		r.run(length)
		r.bottleneck.Limit = then
		r.Heal(r.senders[0].host, r.receiver.host)
	}
}

// idle stops a busy sender for a while, after which the bottleneck is another.
func idle(length time.Duration, then sim.Limit) func(*tableRun) {
	return func(r *tableRun) {
		r.run(time.Second)
		r.Run(length)
		r.refill()
		r.bottleneck.Limit = then
	}
}

// smallMessages sends some, each after the one before has arrived.
func smallMessages(r *tableRun) {
	for range 1000 {
		r.senders[0].send(r.receiver, simBytes()[:64])
		r.senders[0].succeeds(1)
		r.refill()
	}
}
