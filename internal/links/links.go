// Package links has what the links that wrap others have in common.
package links

import (
	"fmt"
	"strings"

	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/udpx"
)

// A Fallback is the link that a driver opens in place of its own, and the reason why.
type Fallback struct {
	udpx.Link
	Reason string
}

// Unwrap implements udpx.Wrapper.
func (f Fallback) Unwrap() udpx.Link { return f.Link }

// Info adds the reason to the link's own.
func (f Fallback) Info() udpx.LinkInfo {
	info := f.Link.Info()
	info.Fallback = strings.TrimSuffix(f.Reason+"; "+info.Fallback, "; ")
	return info
}

const (
	maxFailures = 256
	maxTrain    = 1 << 16
)

// Refusals takes the trains that cannot be sent, and fails them at the next Flush.
// To lend no room for them would make the caller wait, and with it every other peer.
type Refusals struct {
	Failures  []udpx.Failure // for the next Flush
	Datagrams uint64         // in all the trains that were committed

	scratch []byte
	next    udpx.Failure // of the last reservation
	size    int
}

// Reserve lends room for a train that will fail with why, unless too many wait already.
func (r *Refusals) Reserve(route udpx.Route, size int, why error) []byte {
	if len(r.Failures) >= maxFailures || size < 1 || size > maxTrain {
		return nil
	}
	if r.scratch == nil {
		r.scratch = make([]byte, maxTrain)
	}
	r.next, r.size = udpx.Failure{Route: route, Err: fmt.Errorf("send to %v: %w", route.Peer, why)}, size
	return r.scratch[:maxTrain/size*size]
}

// Commit fails the train in the room last reserved.
func (r *Refusals) Commit(t udpx.Train) {
	r.Datagrams += frame.Datagrams(t.Len, r.size)
	r.next.Token = t.Token
	r.Failures = append(r.Failures, r.next)
}

// Flush passes the failures on, unless failed is nil.
func (r *Refusals) Flush(failed func(udpx.Failure)) {
	for _, f := range r.Failures {
		if failed != nil {
			failed(f)
		}
	}
	r.Failures = r.Failures[:0]
}
