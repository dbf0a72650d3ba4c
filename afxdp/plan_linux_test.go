package afxdp

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func probe(h host, d Driver) (r Report, err error) {
	h.Do(func() { r, err = d.Probe() })
	return r, err
}

// wantLink checks that Probe foretells, and Open gives, the named link for a
// reason with the given text. No name means an error with that text.
func wantLink(t *testing.T, h host, d Driver, name, reason string) {
	t.Helper()
	before := programOn(t, h)
	r, probeErr := probe(h, d)
	l, err := tryOpen(t, h, d, udpx.LinkConfig{})
	if name == "" {
		wantError(t, probeErr, reason)
		wantError(t, err, reason)
	} else {
		must(t, errors.Join(probeErr, err))
		if r.Link != name || r.Reason == "" || !strings.Contains(r.Reason, reason) {
			t.Errorf("Probe = %+v, want %s because %q", r, name, reason)
		}
		if info := l.Info(); info.Name != name || !strings.Contains(info.Fallback, reason) || reason == "" && info.Fallback != "" {
			t.Errorf("Info = %+v, want %s because %q", info, name, reason)
		}
		must(t, l.Close())
	}
	if after := programOn(t, h); after != before {
		t.Errorf("the interface had program %d and now has %d", before, after)
	}
}

// needKernel skips a test of something that older kernels lack.
func needKernel(t *testing.T, major, minor int, feature string) {
	t.Helper()
	if releaseBefore(kernelRelease(), major, minor) {
		testnet.Skip(t, "needs Linux %d.%d, for %s", major, minor, feature)
	}
}

func TestRefusedLoadNamesItsCause(t *testing.T) {
	for release, memlock := range map[string]bool{"5.10.0-32-amd64": true, "4.18": true, "5.11.0": false, "6.1.0": false, "": false} {
		err := explainLoad(fmt.Errorf("map create: %w (MEMLOCK may be too low)", unix.EPERM), release)
		if wantError(t, err, "CAP_BPF"); strings.Contains(err.Error(), "MEMLOCK") != memlock {
			t.Errorf("on Linux %q: %v", release, err)
		}
	}
}

func TestModes(t *testing.T) {
	needKernel(t, 6, 3, "a driver's features")
	testnet.CheckDescriptors(t)
	h := newPair(t, testnet.Config{Queues: 4}).A
	with := func(m Mode, generic bool) Driver {
		d := small
		d.Mode, d.Generic = m, generic
		return d
	}
	if r, err := probe(h, small); err != nil || r.Driver != "veth" || r.Queues != 4 {
		t.Errorf("Probe = %+v, %v", r, err)
	}
	wantLink(t, h, with(Auto, false), "sockets", "the veth driver has no zero-copy")
	wantLink(t, h, with(Best, false), "xdp-copy", "the veth driver has no zero-copy")
	wantLink(t, h, with(ZeroCopy, false), "", "the veth driver has no zero-copy")
	wantLink(t, h, with(Copy, false), "xdp-copy", "")
	wantLink(t, h, with(Best, true), "xdp-copy", "generic XDP program")
	wantLink(t, h, with(ZeroCopy, true), "", "generic XDP program")

	_, err := tryOpen(t, h, small, on(netip.IPv6Loopback()))
	wantError(t, err, "::1 is not one of the interface's addresses")

	first := open(t, h, small, h.IPv4)
	if _, err := tryOpen(t, h, small, udpx.LinkConfig{Addr: first.Info().LocalAddr}); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("a second link on one port: %v, want EADDRINUSE", err)
	}
	wantLink(t, h, with(Auto, false), "sockets", "the veth driver has no zero-copy")
	wantLink(t, h, with(Copy, true), "", "Driver.Generic false")
}

func TestDriverWithoutXDP(t *testing.T) {
	needKernel(t, 6, 3, "a driver's features")
	testnet.NeedRoot(t)
	h := testnet.NewHost(t)
	var err error
	h.Do(func() { err = netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}) })
	must(t, err)
	wantLink(t, h, small, "", "the bridge driver has no native XDP")
	wantLink(t, h, variant{generic: true}.driver(), "xdp-copy", "no address")
}

// XDP would see the frames of a bridge's port, but none is addressed to the port.
func TestMemberIsRefused(t *testing.T) {
	h := newPair(t, testnet.Config{}).A
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0"}}
	configure(t, h, func(l netlink.Link) error {
		return errors.Join(netlink.LinkAdd(bridge), netlink.LinkSetMaster(l, bridge))
	})
	wantLink(t, h, small, "", "it is a member of br0")
	wantLink(t, h, Driver{Interface: "eth0"}, "sockets", "it is a member of br0")
}

func TestInfoSaysWhenXDPIsIdle(t *testing.T) {
	h := newPair(t, testnet.Config{}).A
	l := open(t, h, small, netip.IPv4Unspecified())
	addr := addrOn(h.IPv4)
	configure(t, h, func(l netlink.Link) error { return netlink.AddrDel(l, addr) })
	linktest.Until(t, "the warning", func() bool { return strings.Contains(l.Info().Fallback, "XDP is idle on eth0") })
	configure(t, h, func(l netlink.Link) error { return netlink.AddrAdd(l, addr) })
	linktest.Until(t, "the warning to go", func() bool { return l.Info().Fallback == "" })
}

func TestForeignProgramStays(t *testing.T) {
	h := newPair(t, testnet.Config{}).A
	prog, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()},
	})
	must(t, err)
	defer prog.Close()
	configure(t, h, func(l netlink.Link) error { return netlink.LinkSetXdpFd(l, prog.FD()) })
	reason := fmt.Sprintf("another XDP program (id %d)", programOn(t, h))
	wantLink(t, h, small, "", reason)
	wantLink(t, h, variant{generic: true}.driver(), "", reason)
}

// limited opens a link with only the capabilities named by number.
var limited = testnet.Register("limited", func(args []string) error {
	runtime.LockOSThread() // capabilities belong to a thread
	var caps [2]unix.CapUserData
	for _, arg := range args {
		c, _ := strconv.Atoi(arg)
		caps[c/32].Effective |= 1 << (c % 32)
		caps[c/32].Permitted |= 1 << (c % 32)
	}
	err := errors.Join(
		unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 2 << 20, Max: 2 << 20}),
		unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]))
	if err != nil {
		return err
	}
	l, err := small.Open(udpx.LinkConfig{})
	if err != nil {
		fmt.Println(err)
		return nil
	}
	fmt.Println(l.Info().Name)
	return l.Close()
})

// withoutEthtool opens links where generic netlink is refused, so that ethtool is as absent as in a kernel without it.
var withoutEthtool = testnet.Register("without-ethtool", func([]string) error {
	runtime.LockOSThread() // The filter belongs to a thread.
	var code []unix.SockFilter
	for offset, want := range map[uint32]uint32{0: unix.SYS_SOCKET, 16: unix.AF_NETLINK, 32: unix.NETLINK_GENERIC} { // in struct seccomp_data
		code = append(code,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: want, Jt: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
	}
	code = append(code, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)})
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	_, err := small.Open(udpx.LinkConfig{})
	fmt.Println(err)
	l, err := Driver{Interface: "eth0"}.Open(udpx.LinkConfig{})
	if err != nil {
		return err
	}
	fmt.Println(l.Info().Fallback)
	return l.Close()
})

func TestQueuesThatCannotBeCountedAreAnObstacle(t *testing.T) {
	child := newPair(t, testnet.Config{Queues: 4}).A.Start(withoutEthtool.Command())
	for _, what := range []string{"Copy's error", "Auto's fallback"} {
		if line := child.ReadLine(); !strings.Contains(line, "CONFIG_ETHTOOL_NETLINK") {
			t.Errorf("%s is %q", what, line)
		}
	}
	must(t, child.Wait())
}

func TestCapabilities(t *testing.T) {
	h := newPair(t, testnet.Config{}).A
	needed := map[int]string{
		unix.CAP_NET_RAW:   "lacks CAP_NET_RAW:",
		unix.CAP_NET_ADMIN: "lacks CAP_NET_ADMIN:",
		unix.CAP_BPF:       "lacks CAP_BPF:",
		unix.CAP_IPC_LOCK:  "lacks CAP_IPC_LOCK or an RLIMIT_MEMLOCK of 3200 KiB (it is 2048 KiB)",
		unix.CAP_CHOWN:     "xdp-copy", // not needed, so the others are enough
	}
	if releaseBefore(kernelRelease(), 5, 18) {
		needed[unix.CAP_PERFMON] = "only with CAP_PERFMON"
	}
	for without, want := range needed {
		var args []string
		for c := range needed {
			if c != without {
				args = append(args, strconv.Itoa(c))
			}
		}
		child := h.Start(limited.Command(args...))
		if line := child.ReadLine(); !strings.Contains(line, want) {
			t.Errorf("without capability %d: %q, want %q", without, line, want)
		}
		must(t, child.Wait())
	}

	// The program for long frames is a different one, and needs no more.
	needKernel(t, 6, 6, "multi-buffer frames")
	var args []string
	for c := range needed {
		args = append(args, strconv.Itoa(c))
	}
	child := newPair(t, testnet.Config{MTU: 9000}).A.Start(limited.Command(args...))
	if line := child.ReadLine(); line != "xdp-copy" {
		t.Errorf("at an MTU of 9000: %s", line)
	}
	must(t, child.Wait())
}
