package main

import (
	"bytes"
	"time"

	"github.com/udpfab/udpfab/afxdp"
	"github.com/udpfab/udpfab/mrail"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/shm"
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
	pieces    int           // of the net.Buffers that is a request; zero means a plain Write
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
	name              string
	rival             bool
	conns             *carrier // nil if it has no connections, or opens them with package stream
	streams           bool
	congestionControl string               // of TCP; empty means CUBIC
	program           program              // if it does not run one of the job's
	selfTimed         func(*trial) metrics // for a program that takes its own measurement
	meanOnly          bool                 // it gives no median
	needsRoot         bool
	certified         bool

	// The rest is for udpfab alone.
	config   rxd.Config // A process adds its address and its certificates.
	wildcard bool
	flags    rxd.Flags // of the operations that the job is about
	tag      uint64
	watched  bool       // the receiver looks for stalls
	accesses []rxd.Kind // to remote memory, taken in turn
}

func (t transport) String() string { return t.name }

func (t transport) named(name string) transport { t.name = name; return t }

// README.md describes the rivals.
var (
	onTCP    = transport{name: "tcp", rival: true, conns: tcpCarrier}
	onBBR    = transport{name: "tcp-bbr", rival: true, conns: tcpCarrier, congestionControl: "bbr"}
	onTLS    = transport{name: "tls", rival: true, conns: tlsCarrier}
	onQUIC   = transport{name: "quic-go", rival: true, conns: &carrier{listenQUIC, dialQUIC}}
	onKCP    = transport{name: "kcp-go", rival: true, conns: &carrier{listenKCP, dialKCP}}
	onUDP    = transport{name: "udp", rival: true, program: runRawUDP(true)}
	bareLoop = transport{name: "bare-loop", rival: true, program: runBareLoop}
	onUCX    = transport{name: "ucx", rival: true, selfTimed: (*trial).ucxPerftest}

	libfabricRXD = libfabric("libfabric", "udp;ofi_rxd")
	libfabricTCP = libfabric("libfabric-tcp", "tcp;ofi_rxm")
	libfabricSHM = libfabric("libfabric", "shm")
)

var (
	onRXD     = transport{name: "rxd"}
	onRPC     = transport{name: "rpc"}
	onStream  = transport{name: "stream", streams: true}
	sealed    = transport{name: "rxd-sealed", config: rxd.Config{Secret: bytes.Repeat([]byte{7}, rxd.SecretLen)}}
	certified = transport{name: "rxd-tls", certified: true}
	striped   = transport{name: "rxd-paths", config: rxd.Config{Paths: 4}}
	onXDP     = transport{name: "rxd-xdp", config: rxd.Config{Driver: afxdp.Driver{Interface: "eth0", Mode: afxdp.Copy}}, needsRoot: true}
	onSHM     = transport{name: "rxd-shm", config: rxd.Config{Driver: shm.Driver{Only: true}}}
	onRails   = transport{name: "rxd-rails", config: rxd.Config{Driver: twoRails}, watched: true}
	twoRails  = mrail.Driver{Rails: []mrail.Rail{{Interface: "eth0"}, {Interface: "eth1"}}}

	byWrites    = transport{name: "rxd-write", program: onMemory(repeatAccesses), accesses: writes}
	byReads     = transport{name: "rxd-read", program: onMemory(repeatAccesses), accesses: reads}
	byFetchAdds = transport{name: "rxd-fetch-add", program: onMemory(repeatAccesses), accesses: []rxd.Kind{rxd.OpFetch}}

	writes = []rxd.Kind{rxd.OpWrite}
	reads  = []rxd.Kind{rxd.OpRead}
)
