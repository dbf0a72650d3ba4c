package shm

// How links find each other. Each listens on an abstract Unix socket named
// after its UDP address; such names are private to a network namespace and go
// with their process. A writer connects, and sends a hello with the queue's
// memory. The connection then carries wake-ups, and tells each side when the
// other has gone.

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/udpx"
)

const (
	socketType = unix.SOCK_SEQPACKET | unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	// With these the other side cannot cut the memory from under a mapping.
	seals    = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	maxHello = 256
)

// socketName includes the version of the queue's layout, so that links which
// differ in it use the network.
func socketName(addr netip.AddrPort, context int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@udpfab/shm1/%v/%d", addr, context)}
}

// connect finds the link that a datagram to an address of this host would reach.
func connect(peer netip.AddrPort, context int) (int, error) {
	bound := []netip.Addr{peer.Addr(), netip.IPv6Unspecified()}
	if peer.Addr().Is4() {
		bound = append(bound, netip.IPv4Unspecified())
	}
	fd, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	for _, ip := range bound {
		addr := netip.AddrPortFrom(ip, peer.Port())
		err = unix.Connect(fd, socketName(addr, context))
		if errors.Is(err, unix.ECONNREFUSED) && context != 0 {
			err = unix.Connect(fd, socketName(addr, 0)) // context 0 gets the rest
		}
		if !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	if err == nil && sameUser(fd) {
		return fd, nil
	}
	_ = unix.Close(fd)
	if err == nil || errors.Is(err, unix.ECONNREFUSED) {
		return -1, ErrNoPeer
	}
	return -1, os.NewSyscallError("connect", err)
}

func sameUser(fd int) bool {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil || cred.Uid != uint32(os.Geteuid()) {
		return false
	}
	return !isAmbiguous(cred.Uid) || mayInspectPeer(fd, cred.Pid)
}

// isAmbiguous reports whether a user ID stands for more than one user. A user
// namespace shows all whom it does not map as the overflow ID, which is nobody's.
func isAmbiguous(uid uint32) bool {
	overflow := "65534" // the kernel's default
	if text, err := os.ReadFile("/proc/sys/kernel/overflowuid"); err == nil {
		overflow = strings.TrimSpace(string(text))
	}
	if fmt.Sprint(uid) != overflow {
		return false
	}
	uidMap, _ := os.ReadFile("/proc/self/uid_map") // Without it, nothing says that all are mapped.
	return !slices.Equal(strings.Fields(string(uidMap)), []string{"0", "0", "4294967295"})
}

// mayInspectPeer has the kernel compare the true IDs, as it does before it shows a
// process's namespaces. The empty signal then proves that pid is still the peer's.
func mayInspectPeer(fd int, pid int32) bool {
	process, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEERPIDFD)
	if err != nil {
		return false
	}
	defer unix.Close(process)
	_, err = os.Readlink(fmt.Sprintf("/proc/%d/ns/user", pid))
	return err == nil && unix.PidfdSendSignal(process, 0, nil, 0) == nil
}

// offer makes a queue and sends it over fd. The reader will see its datagrams
// as coming along route.
func offer(fd int, route udpx.Route) (memory, error) {
	file, err := unix.MemfdCreate("udpfab-shm", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	defer unix.Close(file)
	if err := unix.Ftruncate(file, queueSize); err != nil {
		return nil, os.NewSyscallError("ftruncate", err)
	}
	if _, err := unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, seals); err != nil {
		return nil, os.NewSyscallError("seal", err)
	}
	mem, err := mapQueue(file)
	if err != nil {
		return nil, err
	}
	if err := unix.Sendmsg(fd, formatHello(route), unix.UnixRights(file), nil, unix.MSG_NOSIGNAL); err != nil {
		_ = unix.Munmap(mem)
		return nil, os.NewSyscallError("sendmsg", err)
	}
	return mem, nil
}

// take receives what offer sent. Its error is EAGAIN if that is yet to come.
func take(fd int) (mem memory, route udpx.Route, err error) {
	hello, control := make([]byte, maxHello), make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := unix.Recvmsg(fd, hello, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, route, err
	}
	var files []int
	if msgs, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(msgs) > 0 {
		files, _ = unix.ParseUnixRights(&msgs[0])
	}
	for _, file := range files {
		defer unix.Close(file)
	}
	if len(files) != 1 {
		return nil, route, errors.New("the hello does not have one descriptor")
	}
	route, err = parseHello(hello[:n])
	if err != nil {
		return nil, route, err
	}
	mem, err = mapQueue(files[0])
	return mem, route, err
}

// mapQueue maps file if no access to it can ever fault.
func mapQueue(file int) (memory, error) {
	var st unix.Stat_t
	var fs unix.Statfs_t
	if got, err := unix.FcntlInt(uintptr(file), unix.F_GET_SEALS, 0); err != nil || got&seals != seals {
		return nil, errors.New("the queue's memory is not sealed")
	}
	if unix.Fstat(file, &st) != nil || st.Size != queueSize || unix.Fstatfs(file, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the queue's memory has the wrong size or kind")
	}
	mem, err := unix.Mmap(file, 0, queueSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

func formatHello(r udpx.Route) []byte { return fmt.Appendf(nil, "%v %v", r.Peer, r.Local) }

func parseHello(hello []byte) (r udpx.Route, err error) {
	from, to, _ := strings.Cut(string(hello), " ")
	r.Peer, err = netip.ParseAddrPort(from)
	if err != nil {
		return r, err
	}
	r.Local, err = netip.ParseAddr(to)
	if err != nil {
		return r, err
	}
	if r.Peer.Port() == 0 || !isHostAddr(r.Peer.Addr()) || !isHostAddr(r.Local) {
		return r, fmt.Errorf("the hello %q names no pair of endpoints", hello)
	}
	return r, nil
}

func isHostAddr(ip netip.Addr) bool {
	plainZone := !strings.ContainsFunc(ip.Zone(), func(c rune) bool { return c <= ' ' || c > '~' })
	return !ip.IsUnspecified() && !ip.IsMulticast() && !ip.Is4In6() && plainZone
}

var bell = []byte{0}

// ring wakes the reader, and reports whether it is still there. A full socket
// has woken it already.
func ring(fd int) bool {
	err := unix.Sendto(fd, bell, unix.MSG_NOSIGNAL, nil)
	return !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET)
}

// A writer finds a link by its address alone, but the kernel may translate that
// address to another endpoint's, as it does for a Kubernetes service. So before
// a link reads a queue, it sends a datagram to the address that the writer used,
// and sees whether that comes back. If not, the writer turns to the network.

// A probe is the random payload of such a datagram.
type probe [48]byte

// abandonAfter is how long a probe is awaited for a writer that has gone.
const abandonAfter = time.Second

// sendProbe leaves in's queue unread until the probe has arrived.
func (l *link) sendProbe(in *inbound) error {
	var p probe
	_, _ = rand.Read(p[:]) // It never fails.
	if l.contextOffset < len(p) {
		p[l.contextOffset] = byte(l.context)
	}
	to := net.UDPAddrFromAddrPort(netip.AddrPortFrom(in.route.Local, l.tx.local.Port()))
	err := l.host.Do(func() error {
		socket, err := net.DialUDP("udp", nil, to)
		if err != nil {
			return err
		}
		defer socket.Close()
		_, err = socket.Write(p[:])
		return err
	})
	if err != nil {
		return err
	}
	in.probedAt, l.rx.probed[p] = l.now, in
	l.rx.networkDue = 0
	return nil
}

// takeProbe reports whether p is a probe, and then acts on it.
func (l *link) takeProbe(p udpx.Packet) bool {
	if len(p.Data) != len(probe{}) || l.rx.probed[probe(p.Data)] == nil {
		return false
	}
	l.attach(l.rx.probed[probe(p.Data)])
	delete(l.rx.probed, probe(p.Data))
	l.probesTaken++
	return true
}

// abandonProbes frees the queues that were not meant for us, once their writers have gone.
func (l *link) abandonProbes() {
	for p, in := range l.rx.probed {
		if in.ended && l.now.Sub(in.probedAt) > abandonAfter {
			delete(l.rx.probed, p)
			l.remove(in)
		}
	}
}
