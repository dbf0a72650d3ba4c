// Package metrics gives the statistics of rxd endpoints to Prometheus.
//
//	prometheus.MustRegister(metrics.NewProcessCollector())
//
// No label names a peer, so the number of series does not grow with the cluster.
// docs/operating.md lists the metrics.
package metrics

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/rxd"
)

// NewProcessCollector returns a collector of the sums over all endpoints of the process, whoever
// opens them and whenever. The counts of one that has closed stay in the sums.
func NewProcessCollector() prometheus.Collector {
	return &collector{func() ([]rxd.Stats, observe.Counts) {
		return []rxd.Stats{rxd.ProcessStats()}, observe.CountProcess()
	}}
}

// NewCollector returns a collector of the sums over some endpoints, such as the
// contexts of a scalable one. To tell several collectors apart, register each
// through [prometheus.WrapRegistererWith].
func NewCollector(endpoints ...*rxd.Endpoint) prometheus.Collector {
	endpoints = slices.Clone(endpoints)
	return &collector{func() (all []rxd.Stats, counts observe.Counts) {
		for _, e := range endpoints {
			all = append(all, e.Stats())
			observe.CountEndpoint(e, &counts)
		}
		return all, counts
	}}
}

// A collector reads the figures for one scrape.
type collector struct {
	read func() ([]rxd.Stats, observe.Counts)
}

// A family is one metric, with at most one label.
type family struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	read func(*rxd.Stats) series
}

// A series has a value for each value of the label, or one under the empty key.
type series map[string]float64

func newFamily(kind prometheus.ValueType, name, label, help string, read func(*rxd.Stats) series) family {
	return family{newDesc(name, help, strings.Fields(label)...), kind, read}
}

func counters(name, label, help string, read func(*rxd.Stats) series) family {
	return newFamily(prometheus.CounterValue, name+"_total", label, help, read)
}

func counter(name, help string, read func(*rxd.Stats) uint64) family {
	return counters(name, "", help, func(s *rxd.Stats) series { return series{"": float64(read(s))} })
}

func gauge(name, help string, read func(*rxd.Stats) float64) family {
	return newFamily(prometheus.GaugeValue, name, "", help, func(s *rxd.Stats) series { return series{"": read(s)} })
}

func seriesOf(counts map[string]uint64) series {
	s := make(series)
	for label, n := range counts {
		s[label] = float64(n)
	}
	return s
}

// dropReasons have their series from the start, so that a rate shows the first drops too.
var dropReasons = strings.Fields(`
	malformed unknown_version other_wire unknown_session unknown_context duplicate not_authentic wrong_secret refused
	crossed_opening ack_beyond_sent no_room protocol_violation send_failed foreign stale_opening beyond_window stray_reply
	unknown_authority expired_certificate wrong_name no_certificate bad_certificate certificate_refused handshake_timeout tls_failed`)

var families = []family{
	counters("operations", "kind", "Operations that have ended, with or without an error.", func(s *rxd.Stats) series {
		o := s.Operations
		return seriesOf(map[string]uint64{"send": o.Sends, "receive": o.Receives, "write": o.Writes, "read": o.Reads, "atomic": o.Atomics})
	}),
	counters("errors", "cause", "Operations that have failed.", func(s *rxd.Stats) series {
		e := s.Errors
		return seriesOf(map[string]uint64{
			"unreachable": e.Unreachable, "peer_restarted": e.PeerRestarted, "access": e.Access, "canceled": e.Canceled,
			"closed": e.Closed, "truncated": e.Truncated, "too_large": e.TooLarge, "other": e.Other,
		})
	}),
	counters("packets", "direction", "Packets sent and received.", func(s *rxd.Stats) series {
		return series{"sent": float64(s.PacketsSent), "received": float64(s.PacketsReceived)}
	}),
	counters("bytes", "direction", "Bytes of UDP payload sent and received.", func(s *rxd.Stats) series {
		return series{"sent": float64(s.BytesSent), "received": float64(s.BytesReceived)}
	}),
	counters("drops", "reason", "Packets that the endpoint dropped.", func(s *rxd.Stats) series {
		drops := seriesOf(s.Drops)
		for _, reason := range dropReasons {
			drops[reason] += 0
		}
		return drops
	}),
	counters("limited_seconds", "limit", "Time for which a limit held data back, summed over sessions.", func(s *rxd.Stats) series {
		l := s.Limited
		return series{"window": l.Window.Seconds(), "credit": l.Credit.Seconds(), "receiver": l.Receiver.Seconds(), "socket": l.Socket.Seconds()}
	}),
	counter("retransmits", "Packets that carried data again.", func(s *rxd.Stats) uint64 { return s.Retransmits }),
	counter("needless_retransmits", "Packets taken for lost that arrived after all.", func(s *rxd.Stats) uint64 { return s.NeedlessRetransmits }),
	counter("probes", "Times that acks were overdue.", func(s *rxd.Stats) uint64 { return s.Probes }),
	counter("congestion_events", "Cuts of a window for loss or ECN.", func(s *rxd.Stats) uint64 { return s.CongestionEvents }),
	counter("ecn_marks", "Congestion marks on the packets sent.", func(s *rxd.Stats) uint64 { return s.ECNMarks }),
	counter("peers_lost", "Sessions that ended without a goodbye.", func(s *rxd.Stats) uint64 { return s.PeersLost }),
	counter("route_changes", "Times that a path moved to a new source port.", func(s *rxd.Stats) uint64 { return s.RouteChanges }),
	counter("access_refused", "Writes, reads and atomics of peers that were refused.", func(s *rxd.Stats) uint64 { return s.AccessRefused }),
	counter("link_receive_drops", "Datagrams lost in this host for want of buffer room.", func(s *rxd.Stats) uint64 { return s.Link.RxDropped }),
	counter("link_send_errors", "Datagrams that the link refused to send.", func(s *rxd.Stats) uint64 { return s.Link.TxErrors }),
	gauge("sessions", "Sessions now.", func(s *rxd.Stats) float64 { return float64(s.Peers) }),
	gauge("waiting_message_bytes", "Budget held by messages that wait for a receive.", func(s *rxd.Stats) float64 { return float64(s.Unexpected) }),
	gauge("allocated_bytes", "The endpoint's own buffers for large messages.", func(s *rxd.Stats) float64 { return float64(s.Allocated) }),
}

func (collector) Describe(descs chan<- *prometheus.Desc) {
	for _, f := range families {
		descs <- f.desc
	}
	for _, d := range [...]*prometheus.Desc{roundTrips, connections, openConnections, calls, callTimes, runningCalls, waitingForReader} {
		descs <- d
	}
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	all, counts := c.read()
	collectCounts(metrics, &counts)
	for _, f := range families {
		sums := make(series)
		for i := range all {
			for label, v := range f.read(&all[i]) {
				sums[label] += v
			}
		}
		for label, v := range sums {
			metrics <- prometheus.MustNewConstMetric(f.desc, f.kind, v, strings.Fields(label)...)
		}
	}
}
