//go:build !linux

package main

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"
)

// Every case is skipped here, for want of namespaces.

func runRawUDP(job, *meter) error                                         { return errors.ErrUnsupported }
func runBareLoop(job, *meter) error                                       { return errors.ErrUnsupported }
func spinning(net.Conn) (io.ReadWriter, error)                            { return nil, errors.ErrUnsupported }
func congestionControl(string) func(_, _ string, _ syscall.RawConn) error { return nil }
func cpuTime() time.Duration                                              { return 0 }
