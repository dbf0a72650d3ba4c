package udpx

import (
	"errors"
	"fmt"
)

// The burst calls are the methods of [Link], on an endpoint that was opened
// with Config.Burst. They take no lock: the caller makes one call on the
// endpoint at a time.

var (
	errNotBurst = errors.New("udpx: the burst calls need an endpoint opened with Config.Burst")
	errBurst    = errors.New("the endpoint was opened with Config.Burst, and takes only the burst calls")
)

// direct returns the link of a burst endpoint. On any other the call would
// race with the endpoint's own polling.
func (e *Endpoint) direct() Link {
	if e.posts != nil {
		panic(errNotBurst)
	}
	return e.link
}

// RecvBurst fills pkts with what has arrived and returns how many. Their Data
// is lent until the next RecvBurst or Close. It fails unless the endpoint was
// opened with Config.Burst; the other burst calls then panic.
func (e *Endpoint) RecvBurst(pkts []Packet) (int, error) {
	if e.posts != nil {
		return 0, errNotBurst
	}
	return e.link.Recv(pkts)
}

// Reserve is the burst call that lends room for one or more datagrams of size
// bytes each, or returns nil if the link is full. See [Link].
func (e *Endpoint) Reserve(r *Route, size int) []byte { return e.direct().Reserve(r, size) }

// Commit is the burst call that queues what was built in the reserved room.
func (e *Endpoint) Commit(t Train) { e.direct().Commit(t) }

// Flush is the burst call that sends the queued trains. It calls failed for
// each that was refused, and reports whether some must wait for a later Flush.
func (e *Endpoint) Flush(failed func(Failure)) (pending bool) { return e.direct().Flush(failed) }

// Arm is the burst call that asks for one wake-up through w, or reports that
// there is work already. If it reports none, call [Waker.Sleep].
func (e *Endpoint) Arm(w *Waker) (ready bool) { return e.direct().Arm(w) }

// OpenPort is the burst call that binds a spare port. It fails with
// errors.ErrUnsupported unless the link is a [PortOpener].
func (e *Endpoint) OpenPort() (uint16, error) {
	if p, ok := As[PortOpener](e.direct()); ok {
		return p.OpenPort()
	}
	return 0, fmt.Errorf("udpx: link %s has no spare ports: %w", e.link.Info().Name, errors.ErrUnsupported)
}

// ClosePort is the burst call that undoes OpenPort.
func (e *Endpoint) ClosePort(port uint16) {
	if p, ok := As[PortOpener](e.direct()); ok {
		p.ClosePort(port)
	}
}

// WatchICMP is the burst call that asks for ICMP errors, as [ICMPWatcher]
// describes. Other links report none.
func (e *Endpoint) WatchICMP(report func(e ICMPError, quote []byte)) {
	if w, ok := As[ICMPWatcher](e.direct()); ok {
		w.WatchICMP(report)
	}
}
