package main

import (
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/udpfab/udpfab/metrics"
	"github.com/udpfab/udpfab/rxd"
)

// listenForMetrics takes a host and port, or a port alone.
func listenForMetrics(addr string) (net.Listener, error) {
	if _, err := strconv.ParseUint(addr, 10, 16); err == nil {
		addr = ":" + addr
	}
	return net.Listen("tcp", addr)
}

// serveMetrics answers Prometheus at /metrics until l is closed.
func serveMetrics(l net.Listener, ep *rxd.Endpoint) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(ep))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	const patience = 10 * time.Second
	server := http.Server{Handler: mux, ReadTimeout: patience, WriteTimeout: patience}
	_ = server.Serve(l) // It fails only once l has closed.
	_ = server.Close()
}
