package afxdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A veth has no zero-copy, and a test machine's kernel may have no VLANs or
// bonds. So TestGuest boots a virtual machine whose only program is this test
// binary, and runs again there. Its cards are joined by a bridge outside.
const (
	guestDirEnv = "UDPFAB_GUEST"
	inGuestEnv  = "UDPFAB_IN_GUEST"
	guestPassed = "the guest's tests passed"

	// guestRunEnv names the subtests to run in the guest, as -run would.
	guestRunEnv = "UDPFAB_GUEST_RUN"
)

// A card is an emulated NIC.
type card struct {
	device    string // QEMU's name and options for it
	tapQueues int
}

// virtio-net has zero-copy only where it uses the platform's DMA interface.
const (
	plainVirtio    = "virtio-net-pci,mq=on,vectors=10"
	zeroCopyVirtio = plainVirtio + ",disable-legacy=on,iommu_platform=on"
)

// The guest's cards, by the last byte of their Ethernet addresses.
const (
	cardVirtio = iota
	cardPeer
	cardPlain
	cardIgb0
	cardIgb1
)

var cards = []card{
	cardVirtio: {zeroCopyVirtio, 2},
	cardPeer:   {zeroCopyVirtio, 1},
	cardPlain:  {plainVirtio, 4},
	cardIgb0:   {"igb", 1},
	cardIgb1:   {"igb", 1},
}

func cardMAC(i int) string { return fmt.Sprintf("02:00:00:00:00:%02x", i) }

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
		testnet.Skip(t, "needs a kernel and QEMU: set %s to what .ci/guest prints", guestDirEnv)
	}
	testnet.NeedRoot(t)
	args := []string{
		"-accel", "tcg", "-M", "q35", "-cpu", "max", "-smp", "1", "-m", "768",
		// The guest's clock counts instructions and skips idle time. So no load on
		// this machine makes a test time out, and waiting for a link costs nothing.
		"-icount", "shift=1,sleep=off",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(dir, "vmlinuz"), "-initrd", makeInitramfs(t, dir),
		"-append", kernelCommandLine(),
	}
	for i, c := range cards {
		// Without a header on the tap, igb gets finished checksums, as from a wire.
		header := map[bool]string{false: "on", true: "off"}[c.device == "igb"]
		args = append(args,
			"-device", fmt.Sprintf("pcie-root-port,id=slot%d,chassis=%d", i, i+1),
			"-device", fmt.Sprintf("%s,bus=slot%d,netdev=n%[2]d,mac=%s,romfile=", c.device, i, cardMAC(i)),
			"-netdev", fmt.Sprintf("tap,id=n%d,ifname=tap%[1]d,queues=%d,vnet_hdr=%s,script=no,downscript=no,vhost=off", i, c.tapQueues, header))
	}

	h := testnet.NewHost(t)
	var err error
	h.Do(func() { err = makeBridge() })
	must(t, err)

	var console bytes.Buffer
	cmd := exec.CommandContext(t.Context(), filepath.Join(dir, "qemu"), args...)
	cmd.Stdout = io.MultiWriter(&console, prefixed{t.Output()})
	cmd.Stderr = cmd.Stdout
	err = h.Start(cmd).Wait()
	if err != nil || !strings.Contains(console.String(), guestPassed) {
		t.Fatalf("the guest failed; QEMU ended with error %v", err)
	}
}

// kernelCommandLine returns the options of the guest's kernel and of its tests.
//
// As a module, virtio_net takes its zero-copy header from a wrong physical address;
// see quirks. With nokaslr that lies past the guest's memory, and reads as
// zero. The word goes last, since the tests get it too and read no flag after it.
func kernelCommandLine() string {
	return "console=ttyS0 quiet panic=-1 mitigations=off " + inGuestEnv + "=1" +
		" -- -test.v -test.timeout=5m -test.run=^TestGuest$/" + os.Getenv(guestRunEnv) + " nokaslr"
}

// prefixed marks the guest's verdicts, so that they are not read as this run's.
type prefixed struct{ io.Writer }

func (p prefixed) Write(b []byte) (int, error) {
	_, err := p.Writer.Write(bytes.ReplaceAll(b, []byte("\n"), []byte("\nguest: ")))
	return len(b), err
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

// makeBridge joins the cards' taps. It carries jumbo frames and VLAN tags.
func makeBridge() error {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0"}}
	errs := []error{netlink.LinkAdd(bridge), netlink.LinkSetUp(bridge)}
	for i, c := range cards {
		tap := &netlink.Tuntap{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP}
		tap.Name = fmt.Sprint("tap", i)
		if c.tapQueues > 1 {
			tap.Flags = netlink.TUNTAP_MULTI_QUEUE_DEFAULTS
		}
		errs = append(errs, netlink.LinkAdd(tap), netlink.LinkSetMTU(tap, 9000), netlink.LinkSetMaster(tap, bridge), netlink.LinkSetUp(tap))
	}
	return errors.Join(errs...)
}

// addrOn returns a with the prefix length that the tests' networks have.
func addrOn(a netip.Addr) *netlink.Addr {
	mask := net.CIDRMask(24, 32)
	if a.Is6() {
		mask = net.CIDRMask(64, 128)
	}
	return &netlink.Addr{IPNet: &net.IPNet{IP: a.AsSlice(), Mask: mask}, Flags: unix.IFA_F_NODAD}
}

func raise(l netlink.Link, a netip.Addr) error {
	return errors.Join(netlink.AddrReplace(l, addrOn(a)), netlink.LinkSetUp(l))
}

// guestMain is the guest's first and only process.
func guestMain(m *testing.M) {
	errs := []error{
		os.Mkdir("/proc", 0o755), unix.Mount("proc", "/proc", "proc", 0, ""),
		os.Mkdir("/sys", 0o755), unix.Mount("sysfs", "/sys", "sysfs", 0, ""),
	}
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

// A guestHost is a namespace in the guest.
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

// newGuestHost returns a namespace with the given cards as eth0, eth1 and so on.
// The first is up, with the host's address.
func newGuestHost(t *testing.T, own ...int) guestHost {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	must(t, err)
	defer home.Close()
	ns, err := netns.New()
	must(t, errors.Join(err, netns.Set(home)))
	h := guestHost{ns, netip.AddrFrom4([4]byte{192, 0, 2, byte(10 + own[0])})}
	all, err := netlink.LinkList()
	must(t, err)
	for i, c := range own {
		nic := all[slices.IndexFunc(all, func(l netlink.Link) bool { return l.Attrs().HardwareAddr.String() == cardMAC(c) })]
		must(t, errors.Join(netlink.LinkSetName(nic, "moving"), netlink.LinkSetNsFd(nic, int(ns))))
		configureNamed(t, h, "moving", func(l netlink.Link) error { return netlink.LinkSetName(l, fmt.Sprint("eth", i)) })
	}
	configure(t, h, func(l netlink.Link) error { return raise(l, h.addr) })
	return h
}

// ethtool runs one of ethtool's commands on a host's eth0. The words are the
// fields of its struct, which starts with the command.
func ethtool(t *testing.T, h host, words *[9]uint32) {
	t.Helper()
	req := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data *[9]uint32
		_    [16]byte
	}{data: words}
	copy(req.name[:], "eth0")
	configure(t, h, func(netlink.Link) error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&req))); errno != 0 {
			return errno
		}
		return nil
	})
}
