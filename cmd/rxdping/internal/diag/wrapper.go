package diag

import (
	"math/rand/v2"

	"github.com/udpfab/udpfab/udpx"
)

// Wrap returns a driver that puts something round the links of another, or
// round sockets if that is nil.
func Wrap(inner udpx.Driver, wrap func(udpx.Link) udpx.Link) udpx.Driver { return wrapper{inner, wrap} }

type wrapper struct {
	inner udpx.Driver
	wrap  func(udpx.Link) udpx.Link
}

func (w wrapper) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	if w.inner == nil {
		w.inner = udpx.Sockets{}
	}
	link, err := w.inner.Open(cfg)
	if err != nil {
		return nil, err
	}
	return w.wrap(link), nil
}

// Lossy returns a driver whose links lose each datagram that they send with the
// given probability.
func Lossy(inner udpx.Driver, probability float64) udpx.Driver {
	if probability == 0 {
		return inner
	}
	return wrapper{inner, func(l udpx.Link) udpx.Link { return &lossyLink{Link: l, probability: probability} }}
}

type lossyLink struct {
	udpx.Link
	probability float64

	// These describe the last reservation.
	room []byte
	size int
}

func (l *lossyLink) Unwrap() udpx.Link { return l.Link }

func (l *lossyLink) Reserve(r *udpx.Route, size int) []byte {
	l.room, l.size = l.Link.Reserve(r, size), size
	return l.room
}

// Commit takes the lost datagrams out of the train, and moves the others up.
func (l *lossyLink) Commit(t udpx.Train) {
	kept, survivors := 0, 0
	for at := 0; at == 0 || at < t.Len; at += l.size {
		if rand.Float64() >= l.probability {
			kept += copy(l.room[kept:], l.room[at:min(at+l.size, t.Len)])
			survivors++
		}
	}
	t.Len = kept
	if survivors > 0 {
		l.Link.Commit(t)
	}
}
