//go:build !linux

package main

import (
	"io"
	"net"
	"os/exec"
	"time"
)

// Every case is skipped here, for want of namespaces.

func runRawUDP(bool) program                             { return nil }
func runBareLoop(*process)                               {}
func spinning(conn net.Conn) io.ReadWriter               { return conn }
func cpuTime() time.Duration                             { return 0 }
func (t *trial) chooseCongestionControl()                {}
func withOwnSysfs(path string, args ...string) *exec.Cmd { return exec.Command(path, args...) }
