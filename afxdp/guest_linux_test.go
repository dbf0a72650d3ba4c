package afxdp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// No veth has zero-copy, so TestGuest boots a virtual machine whose only
// program is this test binary, and runs there again. Its network cards are all
// bridged to the test outside.
const (
	guestDirEnv = "UDPFAB_GUEST"
	inGuestEnv  = "UDPFAB_IN_GUEST"
	guestPassed = "the guest's tests passed"
)

var (
	outside = netip.MustParseAddrPort("192.0.2.1:7000") // an echo server, on sockets

	// virtio-net has zero-copy only where it uses the platform's DMA interface.
	guestNICs = []struct {
		addr     netip.Addr
		queues   int
		zeroCopy bool
	}{
		{netip.MustParseAddr("192.0.2.10"), 2, true},
		{netip.MustParseAddr("192.0.2.11"), 1, true},
		{netip.MustParseAddr("192.0.2.12"), 1, false},
	}
)

func TestGuest(t *testing.T) {
	if os.Getenv(inGuestEnv) != "" {
		testInGuest(t)
		return
	}
	if raceDetector() {
		t.Skip("the guest's program has no race detector, so this would only repeat the plain run")
	}
	dir := os.Getenv(guestDirEnv)
	if dir == "" {
		testnet.Skip(t, "needs a kernel: set %s to what .ci/guest prints", guestDirEnv)
	}
	testnet.NeedRoot(t)
	qemu := testnet.NeedProgram(t, "qemu-system-x86_64")
	args := []string{
		"-accel", "tcg", "-M", "q35", "-cpu", "max", "-smp", "2", "-m", "768",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(dir, "vmlinuz"), "-initrd", makeInitramfs(t, dir),
		"-append", "console=ttyS0 quiet panic=-1 " + inGuestEnv + "=1 -- -test.v -test.run=^TestGuest$",
	}
	for i, nic := range guestNICs {
		device := fmt.Sprintf("virtio-net-pci,netdev=n%d,mac=02:00:00:00:00:1%d,romfile=,mq=on,vectors=6", i, i)
		if nic.zeroCopy {
			device += ",disable-legacy=on,iommu_platform=on"
		}
		args = append(args, "-device", device,
			"-netdev", fmt.Sprintf("tap,id=n%d,ifname=tap%d,queues=%d,script=no,downscript=no,vhost=off", i, i, nic.queues))
	}

	h := testnet.NewHost(t)
	var err error
	h.Do(func() { err = makeBridge() })
	must(t, err)
	serveEcho(t, openRxd(t, h, rxd.Config{}, udpx.Sockets{}, outside))

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var console bytes.Buffer
	cmd := exec.CommandContext(ctx, qemu, args...)
	cmd.Stdout, cmd.Stderr = &console, &console
	err = h.Start(cmd).Wait()
	// The prefix keeps the guest's verdicts from being read as this run's.
	t.Log(strings.ReplaceAll("\n"+console.String(), "\n", "\nguest: "))
	if err != nil || !strings.Contains(console.String(), guestPassed) {
		t.Fatalf("the guest failed; QEMU ended with error %v", err)
	}
}

// makeInitramfs packs the kernel modules, and these tests as /init.
func makeInitramfs(t *testing.T, dir string) string {
	tmp := t.TempDir()
	build := exec.Command(testnet.NeedProgram(t, "go"), "test", "-c", "-race=false", "-vet=off", "-ldflags=-s -w", "-o", filepath.Join(tmp, "init"))
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH=amd64")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the guest's program: %v\n%s", err, out)
	}
	modules, err := filepath.Glob(filepath.Join(dir, "*.ko"))
	must(t, err)

	var archive []byte // cpio, in the "newc" format
	add := func(name string, data []byte) {
		archive = fmt.Appendf(archive, "070701%08x%08x%016x%08x%08x%08x%032x%08x%08x%s\x00",
			len(archive), unix.S_IFREG|0o755, 0, 1, 0, len(data), 0, len(name)+1, 0, name)
		archive = append(archive, make([]byte, -len(archive)&3)...)
		archive = append(append(archive, data...), make([]byte, -len(data)&3)...)
	}
	for _, file := range append(modules, filepath.Join(tmp, "init")) {
		data, err := os.ReadFile(file)
		must(t, err)
		add(filepath.Base(file), data)
	}
	add("TRAILER!!!", nil)
	file := filepath.Join(tmp, "initramfs")
	must(t, os.WriteFile(file, archive, 0o644))
	return file
}

func makeBridge() error {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0"}}
	errs := []error{netlink.LinkAdd(bridge), raise(bridge, outside.Addr())}
	for i, nic := range guestNICs {
		tap := &netlink.Tuntap{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP}
		tap.Name = fmt.Sprint("tap", i)
		if nic.queues > 1 {
			tap.Flags = netlink.TUNTAP_MULTI_QUEUE_DEFAULTS
		}
		errs = append(errs, netlink.LinkAdd(tap), netlink.LinkSetMaster(tap, bridge), netlink.LinkSetUp(tap))
	}
	return errors.Join(errs...)
}

func raise(l netlink.Link, a netip.Addr) error {
	addr := &netlink.Addr{IPNet: &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(24, 32)}}
	return errors.Join(netlink.AddrReplace(l, addr), netlink.LinkSetUp(l))
}

// guestMain is the guest's first and only process.
func guestMain(m *testing.M) {
	errs := []error{os.Mkdir("/proc", 0o755), unix.Mount("proc", "/proc", "proc", 0, "")}
	modules, _ := filepath.Glob("/*.ko")
	for _, name := range modules {
		image, err := os.ReadFile(name)
		errs = append(errs, err, unix.InitModule(image, ""))
	}
	if err := errors.Join(errs...); err != nil {
		fmt.Println(err)
	} else if m.Run() == 0 {
		fmt.Println(guestPassed)
	}
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // waits for the console to drain
	panic(unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF))
}

// A guestHost is a namespace in the guest, with one of its cards as eth0.
type guestHost struct {
	ns   netns.NsHandle
	addr netip.Addr
}

func (h guestHost) Do(f func()) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err := errors.Join(err, netns.Set(h.ns)); err != nil {
		panic(err)
	}
	f()
	if err := errors.Join(netns.Set(home), home.Close()); err != nil {
		panic(err)
	}
	runtime.UnlockOSThread()
}

func newGuestHost(t *testing.T, i int) guestHost {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	must(t, err)
	defer home.Close()
	ns, err := netns.New()
	must(t, errors.Join(err, netns.Set(home)))
	nic, err := netlink.LinkByName(fmt.Sprint("eth", i))
	must(t, err)
	must(t, errors.Join(netlink.LinkSetName(nic, "eth0"), netlink.LinkSetNsFd(nic, int(ns))))
	h := guestHost{ns, guestNICs[i].addr}
	configure(t, h, func(l netlink.Link) error { return raise(l, h.addr) })
	return h
}

// echoOutside makes a verified rxd transfer over the named link.
func echoOutside(t *testing.T, h guestHost, d Driver, name string) {
	t.Helper()
	l := echo(t, h, d, h.addr, outside)
	if got := l.Info().Name; got != name {
		t.Errorf("the transfer used %s, want %s", got, name)
	}
	if name != "sockets" {
		wantMostlyFramed(t, l)
	}
}

func testInGuest(t *testing.T) {
	a, b, plain := newGuestHost(t, 0), newGuestHost(t, 1), newGuestHost(t, 2)
	auto := Driver{Interface: "eth0", Frames: 1024, Endpoints: 2}

	t.Run("ZeroCopy", func(t *testing.T) {
		wantLink(t, a, auto, "xdp-zerocopy", "")
		if r, _ := probe(a, auto); r.Queues != 2 {
			t.Errorf("Probe = %+v, want 2 queues", r)
		}
		echoOutside(t, a, auto, "xdp-zerocopy")
		open(t, a, auto, a.addr)
		wantLink(t, a, small, "", "already has the interface open as xdp-zerocopy")
	})
	t.Run("Fallback", func(t *testing.T) {
		const reason = "the virtio_net driver refused zero-copy"
		if info := open(t, plain, auto, plain.addr).Info(); info.Name != "sockets" || !strings.Contains(info.Fallback, reason) {
			t.Errorf("Info = %+v, want sockets because %s", info, reason)
		}
		_, err := tryOpen(t, plain, Driver{Interface: "eth0", Mode: ZeroCopy}, on(plain.addr))
		wantError(t, err, reason)
		echoOutside(t, plain, auto, "sockets")
		echoOutside(t, plain, Driver{Interface: "eth0", Mode: Best}, "xdp-copy")
	})
	t.Run("Conformance", func(t *testing.T) { conform(t, a, b, auto, a.addr, b.addr) })
	t.Run("DownAndUp", func(t *testing.T) {
		r := rig{a: open(t, a, auto, a.addr), b: open(t, b, auto, b.addr)}
		r.settle(t)
		linktest.Queue(r.a, linktest.To(r.b), make([]byte, 100), 1, udpx.Train{})
		configure(t, a, netlink.LinkSetDown)
		linktest.Flush(t, r.a)
		configure(t, a, netlink.LinkSetUp)
		r.settle(t)
		audit(t, r.a, r.b, linktest.To(r.b))
	})
}
