package clock

import (
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"
)

// Go's own clock ticks only every 0.5 to 15.6 ms on Windows, which would make a
// LAN look like a long path. The performance counter ticks within a microsecond.
var (
	kernel32  = windows.NewLazySystemDLL("kernel32.dll")
	counter   = kernel32.NewProc("QueryPerformanceCounter").Addr()
	frequency = query(kernel32.NewProc("QueryPerformanceFrequency").Addr())
	epoch     = query(counter)
)

// query calls one of the two functions, neither of which can fail since Windows XP.
func query(function uintptr) (value int64) {
	_, _, _ = syscall.SyscallN(function, uintptr(unsafe.Pointer(&value)))
	return value
}

// Now reads the process's monotonic clock.
func Now() Instant {
	const second = int64(time.Second)
	ticks := query(counter) - epoch
	// The seconds are converted apart, or the product would overflow within an hour.
	return Instant(ticks/frequency*second + ticks%frequency*second/frequency).Add(time.Hour)
}
