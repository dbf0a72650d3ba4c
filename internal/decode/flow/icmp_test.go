package flow

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/gopacket/layers"

	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
)

func raw(ip []byte) []byte { return ip }

// bounceEach returns frames in which an error follows each datagram from index
// first to before last.
func bounceEach(ds []dt.Datagram, first, last int, bounce func(quoted []byte) []byte) []dt.Frame {
	var errs []dt.Frame
	for _, d := range ds[first:last] {
		errs = append(errs, dt.Frame{At: d.At, Data: bounce(d.IP())})
	}
	return dt.InOrder(dt.Frames(ds, raw), errs)
}

func findingsText(r *Report) string {
	var lines []string
	for _, f := range r.Findings {
		lines = append(lines, string(f.Kind)+": "+f.Text)
	}
	return strings.Join(lines, "\n")
}

func TestICMPErrorsNameTheCause(t *testing.T) {
	const whole, headersOnly = 128, 0
	for _, c := range []struct {
		from       string
		kind, code uint8
		quoted     int // bytes of the rxd packet
		want       string
	}{
		{"10.0.0.2", 3, 3, whole, "port_closed: 10.0.0.2 reported that its port 2 is closed (ICMP, 4 times"},
		{"10.0.0.2", 3, 3, headersOnly, "port_closed: 10.0.0.2 reported"},
		{"10.0.0.9", 3, 3, whole, `unreachable: 10.0.0.9 reported "port unreachable" for packets to 10.0.0.2:2`},
		{"10.0.0.9", 3, 0, 10, "no route to that network"},
		{"10.0.0.9", 3, 1, whole, "the host is down"},
		{"10.0.0.9", 3, 13, whole, "administratively prohibited"},
		{"10.0.0.9", 11, 0, whole, "routing loop"},
		{"10.0.0.9", 12, 1, whole, "type 12 and code 1"},
		{"fd00::2", 1, 4, whole, "port_closed: fd00::2 reported that its port 2 is closed"},
		{"fd00::9", 1, 0, whole, "no route to that network"},
		{"fd00::9", 1, 1, whole, "administratively prohibited"},
		{"fd00::9", 1, 3, whole, "the host is down"},
		{"fd00::9", 3, 0, whole, "routing loop"},
	} {
		from, s := netip.MustParseAddr(c.from), newTalk()
		if from.Is6() {
			s = talk{dt.NewScript("[fd00::1]:1", "[fd00::2]:2")}
		}
		s.retry(4, func() { s.A.Hello(0) })
		got := findingsText(analyzeFiles(t, bounceEach(s.Datagrams, 0, 4, func(ip []byte) []byte {
			return dt.ICMP(from, s.A.Addr.Addr(), c.kind, c.code, 0, ip[:len(ip)-whole+c.quoted])
		})))
		if !strings.Contains(got, c.want) || strings.Contains(got, "check the address") {
			t.Errorf("type %d code %d: want %q and no guess, got\n%s", c.kind, c.code, c.want, got)
		}
	}
}

func TestICMPGivesTheMTU(t *testing.T) {
	for router, s := range map[string]talk{"10.0.0.9": newTalk(), "fd00::9": {dt.NewScript("[fd00::1]:1", "[fd00::2]:2")}} {
		from, kind, code := netip.MustParseAddr(router), uint8(3), uint8(4)
		if from.Is6() {
			kind, code = 2, 1 // RFC 4443 has the receiver ignore this code
		}
		s.A.Open(false)
		s.A.Send(dt.Probe(1452))
		n := len(s.Datagrams)
		got := findingsText(analyzeFiles(t, bounceEach(s.Datagrams, n-1, n, func(ip []byte) []byte {
			return dt.ICMP(from, s.A.Addr.Addr(), kind, code, 1400, ip[:500])
		})))
		if want := "mtu: " + router + " reported an MTU of 1400 bytes"; !strings.HasPrefix(got, want) {
			t.Errorf("want %q, got %q", want, got)
		}
	}
}

func (s talk) closedPort(ip []byte) []byte {
	return dt.ICMP(s.B.Addr.Addr(), s.A.Addr.Addr(), 3, 3, 0, ip)
}

func TestClosedPortAfterTheLastWordIsNoFault(t *testing.T) {
	for _, encrypted := range []bool{false, true} {
		s := newTalk()
		s.A.Open(encrypted)
		s.exchange(5)
		n := len(s.Datagrams)
		s.retry(3, func() { s.A.Send(dt.Goodbye) })
		if r := analyzeFiles(t, bounceEach(s.Datagrams, n, n+3, s.closedPort)); len(r.Findings) > 0 {
			t.Errorf("got\n%v", r)
		}
	}
}

func TestAClosedSparePortIsAFaultOnlyWhileInUse(t *testing.T) {
	for _, left := range []bool{false, true} {
		s := newTalk()
		s.A.Open(false)
		s.exchange(5)
		own, spare := s.B.Addr, netip.AddrPortFrom(s.B.Addr.Addr(), 999)
		s.B.Addr = spare
		s.B.AckAll()
		if left {
			s.B.Addr = own
			s.B.AckAll()
		}
		s.B.Addr = spare
		s.message(1)
		n := len(s.Datagrams)
		if got := findingsText(analyzeFiles(t, bounceEach(s.Datagrams, n-1, n, s.closedPort))); strings.Contains(got, "port 999 is closed") == left {
			t.Errorf("the peer has left the port: %v; got %q", left, got)
		}
	}
}

func TestLateListenerIsNotCalledPaused(t *testing.T) {
	s := newTalk()
	s.retry(5, func() { s.A.Hello(0) })
	s.A.Open(false)
	got := findingsText(analyzeFiles(t, bounceEach(s.Datagrams, 0, 5, s.closedPort)))
	if !strings.Contains(got, "port_closed") || strings.Contains(got, "paused") {
		t.Errorf("got\n%s", got)
	}
}

func TestErrorAboutATunnelIsNotAboutThePort(t *testing.T) {
	s := newTalk()
	s.retry(4, func() { s.A.Hello(0) })
	got := findingsText(analyzeFiles(t, bounceEach(s.Datagrams, 0, 4, func(ip []byte) []byte {
		inner := slices.Concat(dt.Wrap(nil, &layers.VXLAN{ValidIDFlag: true}), dt.Ethernet(ip))
		return s.closedPort(dt.Datagram{Src: s.A.Addr, Dst: netip.AddrPortFrom(s.B.Addr.Addr(), 4789), Data: inner}.IP())
	})))
	if !strings.Contains(got, "for the VXLAN tunnel that carries") || strings.Contains(got, "port_closed") {
		t.Errorf("got\n%s", got)
	}
}
