// Package metrics gives the statistics of rxd endpoints to Prometheus.
//
//	prometheus.MustRegister(metrics.NewProcessCollector())
//
// No label names a peer, so the number of series does not grow with the cluster.
// docs/operating.md lists the metrics.
package metrics

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/rxd"
)

// NewProcessCollector returns a collector of the sums over all endpoints of the process, whoever
// opens them and whenever. The counts of one that has closed stay in the sums.
func NewProcessCollector() prometheus.Collector {
	return collector(func(out scrape) {
		out.addStats(rxd.ProcessStats())
		out.addCounts(observe.CountProcess())
	})
}

// NewCollector returns a collector of the sums over some endpoints, such as the
// contexts of a scalable one. To tell several collectors apart, register each
// through [prometheus.WrapRegistererWith].
func NewCollector(endpoints ...*rxd.Endpoint) prometheus.Collector {
	endpoints = slices.Clone(endpoints)
	return collector(func(out scrape) {
		var stats rxd.Stats
		var counts observe.Counts
		for _, e := range endpoints {
			observe.Add(&stats, e.Stats())
			observe.Add(&counts, observe.CountEndpoint(e))
		}
		out.addStats(stats)
		out.addCounts(counts)
	})
}

// dropReasons have their series from the start, so that a rate shows the first drops too.
var dropReasons = strings.Fields(`
	malformed unknown_version other_wire unknown_session unknown_context duplicate not_authentic wrong_secret refused
	crossed_opening ack_beyond_sent no_room protocol_violation send_failed foreign stale_opening beyond_window stray_reply
	unknown_authority expired_certificate wrong_name no_certificate bad_certificate certificate_refused handshake_timeout tls_failed
	unexpected_certificate too_many_handshakes`)

var limited = newDesc("limited_seconds_total", "Time for which a limit held data back, summed over sessions, or for reader over connections and calls.", "limit")

// A collector reads the figures. Every metric exists from the start, so a reading also describes them.
type collector func(scrape)

func (c collector) Describe(descs chan<- *prometheus.Desc)   { prometheus.DescribeByCollect(c, descs) }
func (c collector) Collect(metrics chan<- prometheus.Metric) { c(metrics) }

// A scrape takes the metrics of one reading.
type scrape chan<- prometheus.Metric

func (out scrape) addStats(s rxd.Stats) {
	o, e := s.Operations, s.Errors
	out.counters("operations", "kind", "Operations that have ended, with or without an error.", map[string]uint64{
		"send": o.Sends, "receive": o.Receives, "write": o.Writes, "read": o.Reads, "atomic": o.Atomics,
	})
	out.counters("errors", "cause", "Operations that have failed.", map[string]uint64{
		"unreachable": e.Unreachable, "peer_restarted": e.PeerRestarted, "access": e.Access, "canceled": e.Canceled,
		"closed": e.Closed, "truncated": e.Truncated, "too_large": e.TooLarge, "other": e.Other,
	})
	out.counters("packets", "direction", "Packets sent and received.", map[string]uint64{"sent": s.PacketsSent, "received": s.PacketsReceived})
	out.counters("bytes", "direction", "Bytes of UDP payload sent and received.", map[string]uint64{"sent": s.BytesSent, "received": s.BytesReceived})

	drops := make(map[string]uint64)
	for _, reason := range dropReasons {
		drops[reason] = 0
	}
	maps.Copy(drops, s.Drops)
	out.counters("drops", "reason", "Packets that the endpoint dropped.", drops)

	l := s.Limited
	for limit, spent := range map[string]time.Duration{"window": l.Window, "credit": l.Credit, "receiver": l.Receiver, "socket": l.Socket} {
		out.count(limited, spent.Seconds(), limit)
	}
	out.counter("retransmits", "Packets that carried data again.", s.Retransmits)
	out.counter("needless_retransmits", "Packets taken for lost that arrived after all.", s.NeedlessRetransmits)
	out.counter("probes", "Times that acks were overdue.", s.Probes)
	out.counter("congestion_events", "Cuts of a window for loss or ECN.", s.CongestionEvents)
	out.counter("ecn_marks", "Congestion marks on the packets sent.", s.ECNMarks)
	out.counter("peers_lost", "Sessions that ended without a goodbye.", s.PeersLost)
	out.counter("route_changes", "Times that a path moved to a new source port.", s.RouteChanges)
	out.counter("access_refused", "Writes, reads and atomics of peers that were refused.", s.AccessRefused)
	out.counter("link_receive_drops", "Datagrams lost in this host for want of buffer room.", s.Link.RxDropped)
	out.counter("link_send_errors", "Datagrams that the link refused to send.", s.Link.TxErrors)
	out.gauge("sessions", "Sessions now.", float64(s.Peers))
	out.gauge("waiting_message_bytes", "Budget held by messages that wait for a receive.", float64(s.Unexpected))
	out.gauge("allocated_bytes", "The endpoint's own buffers for large messages.", float64(s.Allocated))
}

func (out scrape) addCounts(c observe.Counts) {
	out.histogram(newDesc("round_trip_seconds", "Times from sending a packet to having its ack."), &c.RoundTrips)
	out.gauge("open_connections", "Connections now.", float64(c.OpenConnections))
	out.gauge("running_calls", "Calls in progress now, on either side.", float64(c.RunningCalls))
	out.gauge("waiting_for_reader", "Connections and calls that have filled the peer's window now.", float64(c.WaitingForReader))
	out.count(limited, c.ReaderWait.Seconds(), observe.LimitReader)

	out.count(newDesc("failed_dials_total", "Dials that were refused, found no route or timed out."), float64(c.FailedDials))
	connections := newDesc("connections_total", "Connections that have opened.", "side")
	calls := newDesc("calls_total", "Calls that have ended.", "side", "method", "outcome")
	callTimes := newDesc("call_seconds", "Times from the start of a call to its outcome.", "side", "method")
	for i, side := range observe.Sides {
		out.count(connections, float64(c.Connections[i]), side)
		for method, number := range observe.Methods(observe.Side(i)) {
			ended := c.Of(observe.Side(i), number)
			out.histogram(callTimes, &ended.Times, side, method)
			for outcome, n := range ended.Outcomes {
				out.count(calls, float64(n), side, method, observe.Outcomes[outcome])
			}
		}
	}
}

func newDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("udpfab_"+name, help, labels, nil)
}

func (out scrape) count(desc *prometheus.Desc, v float64, labels ...string) {
	out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, v, labels...)
}

func (out scrape) counter(name, help string, n uint64) {
	out.count(newDesc(name+"_total", help), float64(n))
}

func (out scrape) counters(name, label, help string, byLabel map[string]uint64) {
	desc := newDesc(name+"_total", help, label)
	for value, n := range byLabel {
		out.count(desc, float64(n), value)
	}
}

func (out scrape) gauge(name, help string, v float64) {
	out <- prometheus.MustNewConstMetric(newDesc(name, help), prometheus.GaugeValue, v)
}

func (out scrape) histogram(desc *prometheus.Desc, h *observe.Histogram, labels ...string) {
	var count uint64
	below, last := make(map[float64]uint64), len(h.Buckets)-1
	for i, n := range h.Buckets[:last] {
		count += n
		below[float64(observe.FirstBound<<i)/1e9] = count
	}
	out <- prometheus.MustNewConstHistogram(desc, count+h.Buckets[last], h.Seconds, below, labels...)
}
