package udpx

import (
	"time"

	"golang.org/x/sys/unix"
)

// An ages decides whether the socket reports timestamps. They tell a caller
// that polls without pause, and gets one datagram at a time, only that its
// datagrams are fresh, and add a few percent to its round trip. So after
// freshRun such datagrams they are off, until the caller falls behind or sleeps.
//
// The kernel goes on stamping meanwhile, for the link's probe socket. Only the
// first few datagrams of a backlog lack an age.
type ages struct {
	off   bool
	fresh int // in a row
}

const (
	freshRun = 64
	freshAge = 20 * time.Microsecond
)

// judgeAges takes note of a Recv that found something. It was lone if the Recv
// before it had found nothing.
func (l *socketLink) judgeAges(lone bool, age time.Duration) {
	if !lone || age > freshAge {
		l.needAges()
	} else if !l.ages.off {
		l.ages.fresh++
		if l.ages.fresh == freshRun {
			l.ages.off = l.set(unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 0) == nil
		}
	}
}

func (l *socketLink) needAges() {
	if l.ages.off {
		_ = l.set(unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1) // it worked when the link opened
	}
	l.ages = ages{}
}
