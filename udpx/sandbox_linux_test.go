//go:build !386

// On 386, socket calls go through socketcall, whose arguments seccomp cannot see.

package udpx_test

import (
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

// A sandbox makes a system call do nothing and return errno, if its second and
// later arguments begin with args.
type sandbox struct {
	errno unix.Errno
	call  uint32
	args  []uint32
}

func withoutOption(level, name uint32) sandbox {
	return sandbox{unix.EOPNOTSUPP, unix.SYS_SETSOCKOPT, []uint32{level, name}}
}

var ignoresUDPOptions = sandbox{0, unix.SYS_SETSOCKOPT, []uint32{unix.SOL_UDP}}

// enter confines the test's thread, which ends with the test.
func (s sandbox) enter(t *testing.T) {
	runtime.LockOSThread()
	var code []unix.SockFilter
	for i, want := range append([]uint32{s.call}, s.args...) {
		offset := uint32(0) // in struct seccomp_data
		if i > 0 {
			offset = uint32(16 + 8*i)
		}
		code = append(code,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: want, Jt: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
	}
	code = append(code, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(s.errno)})
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		t.Fatal(err)
	}
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		testnet.Skip(t, "no seccomp: %v", errno)
	}
}

// exchangeBursts sends several trains at once each way, in both families.
func exchangeBursts(t *testing.T, p *testnet.Pair, a, b udpx.Link) {
	t.Helper()
	const trains, perTrain, size = 5, 4, 1000
	burst := func(from, to udpx.Link, r udpx.Route) udpx.Route {
		data := linktest.Pattern(1, trains*perTrain*size)
		for i := range trains {
			linktest.Queue(from, r, data[i*perTrain*size:][:perTrain*size], size, udpx.Train{ECN: udpx.ECT0})
		}
		if failures := linktest.Flush(t, from); len(failures) > 0 {
			t.Fatal(failures[0].Err)
		}
		got := linktest.Recv(t, to, trains*perTrain)
		for i := range got {
			if string(got[i].Data) != string(data[i*size:][:size]) || to.Info().ECN && got[i].ECN != udpx.ECT0 {
				t.Fatalf("datagram %d differs", i)
			}
		}
		return got[0].Route
	}
	for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
		burst(b, a, burst(a, b, routeTo(ip, b)))
	}
}

func TestSandboxes(t *testing.T) {
	for reason, s := range map[string]sandbox{
		"may be fragmented":   withoutOption(unix.SOL_IP, unix.IP_MTU_DISCOVER),
		"IP_RECVTOS":          withoutOption(unix.SOL_IP, unix.IP_RECVTOS),
		"IPV6_RECVTCLASS":     withoutOption(unix.SOL_IPV6, unix.IPV6_RECVTCLASS),
		"IP_PKTINFO":          withoutOption(unix.SOL_IP, unix.IP_PKTINFO),
		"IP_RECVERR":          withoutOption(unix.SOL_IP, unix.IP_RECVERR),
		"no GSO,":             withoutOption(unix.SOL_UDP, unix.UDP_SEGMENT),
		"no GRO,":             withoutOption(unix.SOL_UDP, unix.UDP_GRO),
		"ignores UDP options": ignoresUDPOptions,
		"SO_TIMESTAMPNS":      {unix.ENOPROTOOPT, unix.SYS_SETSOCKOPT, nil}, // It lacks every option.
		"sendmmsg":            {unix.EPERM, unix.SYS_SENDMMSG, nil},
		"recvmmsg":            {unix.ENOSYS, unix.SYS_RECVMMSG, nil},
	} {
		t.Run(reason, func(t *testing.T) {
			p := testnet.NewPair(t, testnet.Config{})
			s.enter(t)
			cfg := udpx.LinkConfig{DontFragment: true}
			a, b := openIn(t, p.A, udpx.Sockets{}, cfg), openIn(t, p.B, udpx.Sockets{}, cfg)
			watcher, _ := udpx.As[udpx.ICMPWatcher](a)
			watcher.WatchICMP(func(udpx.ICMPError, []byte) {})
			fallback := a.Info().Fallback
			if !strings.Contains(fallback, reason) {
				t.Errorf("Fallback is %q", fallback)
			}
			want := 1472
			if strings.Contains(fallback, "may be fragmented") {
				want = 1232
			}
			if got := a.MaxPayload(routeTo(p.B.IPv4, b)); got != want {
				t.Errorf("MaxPayload is %d, want %d", got, want)
			}
			exchangeBursts(t, p, a, b)
		})
	}
}

func TestSandboxEnteredAfterOpen(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	a, b := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
	sandbox{unix.ENOSYS, unix.SYS_SENDMMSG, nil}.enter(t)
	sandbox{unix.EPERM, unix.SYS_RECVMMSG, nil}.enter(t)
	exchangeBursts(t, p, a, b)
	if fallback := a.Info().Fallback; !strings.Contains(fallback, "sendmmsg") || !strings.Contains(fallback, "recvmmsg") {
		t.Errorf("Fallback is %q", fallback)
	}
}

func TestContextsWithoutSteering(t *testing.T) {
	for name, s := range map[string]sandbox{"refused": withoutOption(unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF), "gVisor": ignoresUDPOptions} {
		t.Run(name, func(t *testing.T) {
			h, addr := testnet.NewHost(t), netip.MustParseAddrPort("127.0.0.1:9000")
			s.enter(t)
			contexts := openContexts(t, h, udpx.Sockets{}, addr, 2)
			if fallback := contexts[1].Info().Fallback; !strings.Contains(fallback, "any context") {
				t.Errorf("Fallback is %q", fallback)
			}
			expectBusy(t, h, addr, "beside other contexts")
			linktest.Send(t, contexts[0], linktest.To(contexts[0]), []byte{1})
			linktest.Until(t, "the datagram", func() bool { return len(linktest.Poll(t, contexts[0]))+len(linktest.Poll(t, contexts[1])) == 1 })
		})
	}
}

// Once a link has been armed, arming it again must cost no epoll_ctl. One that
// failed would make Arm report work.
func TestArmingAgainWithSparePortsMakesNoEpollCall(t *testing.T) {
	l, sleeper := linktest.Open(t, udpx.Sockets{}, linktest.On("127.0.0.1")), linktest.NewSleeper(t)
	for range 2 { // The second round has a new epoll instance, with the old one's descriptor.
		spare := openPort(t, l)
		for sleeper.Arm(l) || sleeper.Park(10*time.Millisecond) {
		}
		sleeper.Arm(l)
		linktest.Send(t, l, udpx.Route{Peer: netip.AddrPortFrom(l.Info().LocalAddr.Addr(), spare)}, []byte{1})
		if !sleeper.Park(10 * time.Second) {
			t.Fatal("a datagram for the spare port woke nobody")
		}
		linktest.Recv(t, l, 1)
		ability[udpx.PortOpener](t, l).ClosePort(spare)
	}
	openPort(t, l)
	sleeper.Arm(l)
	sandbox{unix.EPERM, unix.SYS_EPOLL_CTL, nil}.enter(t)
	if sleeper.Arm(l) {
		t.Error("the second Arm called epoll_ctl")
	}
}
