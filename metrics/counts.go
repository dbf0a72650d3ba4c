package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/udpfab/udpfab/internal/observe"
)

// This file has the metrics of round trips, connections and calls.

func newDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("udpfab_"+name, help, labels, nil)
}

var (
	roundTrips       = newDesc("round_trip_seconds", "Times from sending a packet to having its ack.")
	connections      = newDesc("connections_total", "Connections that have opened.", "side")
	openConnections  = newDesc("open_connections", "Connections now.")
	calls            = newDesc("calls_total", "Calls that have ended.", "side", "method", "outcome")
	callTimes        = newDesc("call_seconds", "Times from the start of a call to its outcome.", "side", "method")
	runningCalls     = newDesc("running_calls", "Calls in progress now, on either side.")
	waitingForReader = newDesc("waiting_for_reader", "Connections and calls that have filled the peer's window now.")
)

func collectCounts(metrics chan<- prometheus.Metric, c *observe.Counts) {
	metrics <- histogram(roundTrips, &c.RoundTrips)
	metrics <- prometheus.MustNewConstMetric(openConnections, prometheus.GaugeValue, float64(c.OpenConnections))
	metrics <- prometheus.MustNewConstMetric(runningCalls, prometheus.GaugeValue, float64(c.RunningCalls))
	metrics <- prometheus.MustNewConstMetric(waitingForReader, prometheus.GaugeValue, float64(c.WaitingForReader))
	for i, side := range observe.Sides {
		metrics <- prometheus.MustNewConstMetric(connections, prometheus.CounterValue, float64(c.Connections[i]), side)
		for method, number := range observe.Methods(observe.Side(i)) {
			ended := c.Of(observe.Side(i), number)
			metrics <- histogram(callTimes, &ended.Times, side, method)
			for outcome, n := range ended.Outcomes {
				metrics <- prometheus.MustNewConstMetric(calls, prometheus.CounterValue, float64(n), side, method, observe.Outcomes[outcome])
			}
		}
	}
}

func histogram(desc *prometheus.Desc, h *observe.Histogram, labels ...string) prometheus.Metric {
	var count uint64
	below, last := make(map[float64]uint64), len(h.Buckets)-1
	for i, n := range h.Buckets[:last] {
		count += n
		below[float64(observe.FirstBound<<i)/1e9] = count
	}
	return prometheus.MustNewConstHistogram(desc, count+h.Buckets[last], h.Seconds, below, labels...)
}
