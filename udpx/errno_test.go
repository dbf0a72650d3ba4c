package udpx

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"
)

func TestWinsockErrorsMatchTheUsualConstants(t *testing.T) {
	const wsaEMSGSIZE, wsaEACCES = syscall.Errno(10040), syscall.Errno(10013)
	sent := func(errno syscall.Errno) error {
		return &net.OpError{Op: "write", Err: os.NewSyscallError("wsasendmsg", errno)}
	}
	err := translateWinsock(sent(wsaEMSGSIZE))
	if !errors.Is(err, syscall.EMSGSIZE) || !errors.Is(err, wsaEMSGSIZE) || err.Error() != sent(wsaEMSGSIZE).Error() {
		t.Errorf("WSAEMSGSIZE became %#v", err)
	}
	const wsaEADDRINUSE = syscall.Errno(10048)
	if err := translateWinsock(sent(wsaEADDRINUSE)); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("WSAEADDRINUSE became %#v", err)
	}
	if err := translateWinsock(sent(wsaEACCES)); errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("WSAEACCES became %#v", err)
	}
}
