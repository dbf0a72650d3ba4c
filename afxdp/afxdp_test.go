package afxdp

import (
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/udpx"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func loopback(t *testing.T) string {
	all, err := net.Interfaces()
	for _, ifi := range all {
		if ifi.Flags&net.FlagLoopback != 0 {
			return ifi.Name
		}
	}
	t.Fatalf("no loopback interface: %v", err)
	return ""
}

func TestBadDriver(t *testing.T) {
	lo := loopback(t)
	for want, d := range map[string]Driver{
		"Interface is empty":        {},
		"no such network interface": {Interface: "absent0"},
		"unknown mode 9":            {Interface: lo, Mode: 9},
		"Frames is 100":             {Interface: lo, Frames: 100},
		"Frames is 65536":           {Interface: lo, Frames: 65536},
		"Frames is -64":             {Interface: lo, Frames: -64},
		"Endpoints is 65":           {Interface: lo, Endpoints: 65},
		"another interface":         {Interface: lo, Sockets: udpx.Sockets{Interface: "other0"}},
	} {
		_, err := d.Open(linktest.On("127.0.0.1"))
		wantError(t, err, want)
		_, err = d.Probe()
		wantError(t, err, want)
	}
}

// No system has AF_XDP on its loopback interface, so this runs everywhere.
func TestFallsBackOnLoopback(t *testing.T) {
	d := Driver{Interface: loopback(t)}
	r, err := d.Probe()
	if err != nil || r.Link != "sockets" || r.Reason == "" {
		t.Fatalf("Probe = %+v, %v", r, err)
	}
	a, b := linktest.Open(t, d, linktest.On("127.0.0.1")), linktest.Open(t, d, linktest.On("127.0.0.1"))
	if info := a.Info(); info.Name != "sockets" || !strings.Contains(info.Fallback, r.Reason) {
		t.Errorf("Info = %+v, want sockets because %s", info, r.Reason)
	}
	if _, ok := udpx.As[udpx.Multicaster](a); !ok {
		t.Error("the fallback has lost multicast")
	}
	linktest.Send(t, a, linktest.To(b), []byte("hello"))
	linktest.Recv(t, b, 1)

	for _, d.Mode = range []Mode{Best, ZeroCopy, Copy} {
		if _, err := d.Open(linktest.On("127.0.0.1")); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("mode %d: %v, want ErrUnsupported", d.Mode, err)
		}
	}
}
