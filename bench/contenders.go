package main

import (
	"time"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/mrail"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/shm"
	"github.com/udpfab/udpfab/udpx"
)

// A contender is one way to do a case's job.
type contender struct {
	job
	transport
}

// A job is the work that a case gives to its contenders.
type job struct {
	native    program // on udpfab's own interfaces
	overConns program // for a transport that has a carrier

	size      int           // of a message
	reply     int           // the size of a reply, if it is another
	oneWay    bool          // messages are not answered, and are counted where they arrive
	window    int           // operations in flight, where the transport has such a thing
	flows     int           // senders, callers or contexts; zero means one
	poll      bool          // spin instead of blocking
	pieces    int           // in which a request is written; zero means one
	gap       time.Duration // between a caller's calls
	deadline  time.Duration // of each call, unless zero
	crowd     int           // idle peers, or operations that wait to be matched
	garbage   bool          // each process keeps the collector busy
	computing int           // goroutines of the server that never block
	beside    *contender    // competing traffic between two more processes
	alone     bool          // a client without a server
	spread    bool          // on every core, not pinned to one
}

func (j job) by(transports ...transport) (contenders []contender) {
	for _, t := range transports {
		contenders = append(contenders, contender{j, t})
	}
	return contenders
}

// A transport is what a contender does its job with. The zero value is udpfab with its defaults.
type transport struct {
	name      string
	rival     bool
	carrier   func(*process) carrier
	program   program              // if it does not run one of the job's
	selfTimed func(*trial) metrics // for a program that takes its own measurement
	meanOnly  bool                 // it gives no median
	needsRoot bool
	sealed    bool
	certified bool

	// The rest is for udpfab alone.
	link     func(nics []string) udpx.Driver
	wire     rxd.Wire
	paths    int
	wildcard bool
	tagged   bool       // a stream has tags
	ordered  bool       // it does without the flag Unordered
	watched  bool       // the receiver looks for stalls
	accesses []rxd.Kind // to remote memory, taken in turn
}

func (t transport) named(name string) transport { t.name = name; return t }

func (t transport) metricFor(wanted string) string {
	if t.meanOnly && wanted == p50 {
		return mean
	}
	return wanted
}

// README.md describes the rivals.
var (
	onTCP    = transport{name: "tcp", rival: true, carrier: tcpWith("cubic")}
	onBBR    = transport{name: "tcp-bbr", rival: true, carrier: tcpWith("bbr")}
	onTLS    = transport{name: "tls", rival: true, carrier: tcpWith("cubic"), sealed: true}
	onQUIC   = transport{name: "quic-go", rival: true, carrier: openQUIC}
	onKCP    = transport{name: "kcp-go", rival: true, carrier: openKCP}
	onUDP    = transport{name: "udp", rival: true, program: runRawUDP(true)}
	bareLoop = transport{name: "bare-loop", rival: true, program: runBareLoop}
	onUCX    = transport{name: "ucx", rival: true, selfTimed: (*trial).ucxPerftest}

	libfabricRXD = libfabric("libfabric", "udp;ofi_rxd")
	libfabricTCP = libfabric("libfabric-tcp", tcpProvider)
	libfabricSHM = libfabric("libfabric", "shm")
)

var (
	onRXD     = transport{name: "rxd"}
	onRPC     = transport{name: "rpc"}
	onStream  = transport{name: "stream", carrier: openStream}
	sealed    = transport{name: "rxd-sealed", sealed: true}
	certified = transport{name: "rxd-tls", certified: true}
	striped   = transport{name: "rxd-paths", paths: 4}
	onXDP     = transport{name: "rxd-xdp", link: xdpLink, needsRoot: true}
	onSHM     = transport{name: "rxd-shm", link: fixedLink(shm.Driver{Only: true})}
	onRails   = transport{name: "rxd-rails", link: railsLink, watched: true}

	byWrites    = transport{name: "rxd-write", program: accessMemory, accesses: writes}
	byReads     = transport{name: "rxd-read", program: accessMemory, accesses: reads}
	byFetchAdds = transport{name: "rxd-fetch-add", program: accessMemory, accesses: []rxd.Kind{rxd.OpFetch}}

	writes = []rxd.Kind{rxd.OpWrite}
	reads  = []rxd.Kind{rxd.OpRead}
)

func fixedLink(d udpx.Driver) func([]string) udpx.Driver {
	return func([]string) udpx.Driver { return d }
}

func xdpLink(nics []string) udpx.Driver { return afxdp.Driver{Interface: nics[0], Mode: afxdp.Copy} }

func railsLink(nics []string) udpx.Driver {
	var d mrail.Driver
	for _, name := range nics {
		d.Rails = append(d.Rails, mrail.Rail{Interface: name})
	}
	return d
}
