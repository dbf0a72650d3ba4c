package rxd_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// A goroutine that spins would show in the processor time, and one that wakes
// on a timer in the context switches.
func TestIdleEndpointsUseNoCPU(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: make([]byte, 1<<20)})
	p.B.Run(rxd.Op{Kind: rxd.OpSend}) // which waits, unreceived
	blocked := inBackground(func() error { _, _, err := p.B.Recv(p.B.Ctx, nil); return err })

	usage := func() (cpu time.Duration, switches int64, packets uint64) {
		var u syscall.Rusage
		rxdtest.Must(t, syscall.Getrusage(syscall.RUSAGE_SELF, &u))
		return time.Duration(u.Utime.Nano() + u.Stime.Nano()), int64(u.Nvcsw), p.A.Stats().PacketsSent + p.B.Stats().PacketsSent //nolint:unconvert // 32 bits on some systems
	}
	rxdtest.Eventually(t, "the process is at rest", func() bool {
		cpu0, switches0, packets0 := usage()
		time.Sleep(300 * time.Millisecond)
		cpu, switches, packets := usage()
		t.Logf("%v of CPU, %d context switches, %d packets", cpu-cpu0, switches-switches0, packets-packets0)
		return cpu-cpu0 < 2*time.Millisecond && switches-switches0 < 25 && packets == packets0
	})
	p.A.Run(rxd.Op{Kind: rxd.OpSend})
	rxdtest.Must(t, blocked())
}
