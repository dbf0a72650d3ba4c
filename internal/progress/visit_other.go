//go:build !linux

package progress

import (
	"runtime"
	"time"
)

// A networkVisit makes the runtime look at the network. Here that is the
// shortest sleep that leaves it time to.
type networkVisit struct{}

func (*networkVisit) open() error { return nil }

func (*networkVisit) wait() (watched bool) {
	time.Sleep(5 * time.Microsecond)
	runtime.Gosched() // A timer skips the run queue, whose length the visit is to show.
	return false
}

func (*networkVisit) close() {}
