package udpx

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/udpfab/udpfab/internal/addrtab"
)

const (
	portableSlots = 64
	// Package net has no send that fails rather than wait, so a Flush waits
	// this long for a full socket, and the next is due as much later.
	portablePatience = time.Millisecond
)

// A portableLink is a socket of package net. A goroutine reads it into slots,
// and leaves datagrams in the kernel while none is free.
type portableLink struct {
	sendQueue
	conn        *net.UDPConn
	info        LinkInfo
	interfaces  interfaces
	mayFragment error // from forbidFragments

	free, filled chan *Packet
	lent         []*Packet
	waker        atomic.Pointer[Waker] // of the last Arm, until it is woken
	readErr      atomic.Pointer[error]
	reading      sync.WaitGroup

	source  netip.Addr // what control asks to send from
	control []byte
}

func openPortable(cfg socketConfig) (socket, error) {
	if cfg.Contexts > 1 {
		return nil, fmt.Errorf("contexts on portable sockets: %w", errors.ErrUnsupported)
	}
	l := &portableLink{
		info:       LinkInfo{Name: "sockets-portable", MaxDatagram: maxDatagram, RecvBufferAsked: cfg.RecvBuffer},
		sendQueue:  sendQueue{arena: make([]byte, 2*maxDatagram), stats: cfg.stats},
		interfaces: listInterfaces(),
		free:       make(chan *Packet, portableSlots),
		filled:     make(chan *Packet, portableSlots),
	}
	network := "udp"
	if cfg.Addr.Addr().Is4() {
		network = "udp4"
	}
	lc := net.ListenConfig{Control: func(network, _ string, c syscall.RawConn) (err error) {
		controlErr := c.Control(func(fd uintptr) {
			v6 := network == "udp6"
			err = cmp.Or(cfg.setOptions(fd, v6), confine(fd, v6, cfg.Interface))
			if cfg.DontFragment {
				l.mayFragment = forbidFragments(fd, v6, &l.info)
			}
		})
		return errors.Join(controlErr, err)
	}}
	conn, err := lc.ListenPacket(context.Background(), network, net.UDPAddrFromAddrPort(cfg.Addr).String())
	if err != nil {
		return nil, translateWinsock(err)
	}
	l.conn = conn.(*net.UDPConn)
	l.info.LocalAddr = addrtab.Canonical(conn.LocalAddr().(*net.UDPAddr).AddrPort())

	largestTaken(l.conn.SetWriteBuffer, cfg.SendBuffer)
	l.info.RecvBuffer = largestTaken(l.conn.SetReadBuffer, cfg.RecvBuffer)
	if raw, err := l.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { l.info.RecvBuffer = grantedRecvBuffer(fd, l.info.RecvBuffer) })
	}
	if l.wildcard() {
		err4 := ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true)
		err6 := ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
		if err4 != nil && err6 != nil {
			l.info.fallBack("the system chooses the source address of replies: " + err4.Error())
		}
	}
	for range portableSlots {
		l.free <- new(Packet)
	}
	l.reading.Go(l.read)
	return l, nil
}

// largestTaken halves size until set takes it.
func largestTaken(set func(int) error, size int) int {
	for set(size) != nil && size > 4096 {
		size /= 2
	}
	return size
}

func (l *portableLink) wildcard() bool { return l.info.LocalAddr.Addr().IsUnspecified() }

func (l *portableLink) read() {
	buf, control := make([]byte, 1<<16), make([]byte, 128)
	var lastControl []byte
	var local netip.Addr
	if !l.wildcard() {
		local = l.info.LocalAddr.Addr()
	}
	for p := range l.free {
		n, controlSize, _, from, err := l.conn.ReadMsgUDPAddrPort(buf, control)
		if err != nil {
			l.readErr.Store(new(err))
			l.waker.Swap(nil).Wake()
			return
		}
		if c := control[:controlSize]; !bytes.Equal(c, lastControl) { // parsing allocates
			lastControl, local = append(lastControl[:0], c...), l.destination(c)
		}
		p.Route, p.Data = Route{Peer: addrtab.Canonical(from), Local: local}, append(p.Data[:0], buf[:n]...)
		l.filled <- p
		l.waker.Swap(nil).Wake()
	}
}

// destination returns the address that a datagram was sent to, if a reply can
// come from it.
func (l *portableLink) destination(control []byte) netip.Addr {
	var cm4 ipv4.ControlMessage
	var cm6 ipv6.ControlMessage
	_, _ = cm4.Parse(control), cm6.Parse(control) // what fails to parse leaves Dst unset
	ip, ok := netip.AddrFromSlice(cm4.Dst)
	if !ok {
		ip, _ = netip.AddrFromSlice(cm6.Dst)
	}
	ip = ip.Unmap()
	if ip.IsMulticast() || l.interfaces.isBroadcast(ip) {
		return netip.Addr{}
	}
	return ip
}

func (l *portableLink) Recv(pkts []Packet) (int, error) {
	if l.arena == nil { // Close has released it.
		return 0, net.ErrClosed
	}
	for _, p := range l.lent {
		l.free <- p
	}
	l.lent = l.lent[:0]
	n := min(len(pkts), len(l.filled))
	for i := range n {
		p := <-l.filled
		pkts[i], l.lent = *p, append(l.lent, p)
		l.stats.RxBytes += uint64(len(p.Data))
	}
	l.stats.RxPackets += uint64(n)
	l.stats.RxCalls += uint64(n)
	if err := l.readErr.Load(); n == 0 && err != nil {
		return 0, *err
	}
	return n, nil
}

func (l *portableLink) Flush(failed func(Failure)) bool {
	if l.pending() {
		_ = l.conn.SetWriteDeadline(time.Now().Add(portablePatience))
	}
	for renewed := false; l.pending(); {
		t := &l.trains[l.head]
		data := t.data[:min(t.size, len(t.data))]
		_, _, err := l.conn.WriteMsgUDPAddrPort(data, l.controlFor(t.route.Local, len(data)), t.route.Peer)
		switch {
		case err == nil:
			l.stats.TxCalls++
			l.sent(len(data))
		case !errors.Is(err, os.ErrDeadlineExceeded):
			l.fail(translateWinsock(err), failed)
		case renewed:
			return true
		default: // the time may have gone on sending rather than waiting
			_ = l.conn.SetWriteDeadline(time.Now().Add(portablePatience))
			renewed = true
		}
	}
	return false
}

// padsEmpty says that package syscall adds a byte to an empty datagram that has a
// control message.
const padsEmpty = runtime.GOOS != "linux" && runtime.GOOS != "windows"

// controlFor returns the control message that sends size bytes from source.
func (l *portableLink) controlFor(source netip.Addr, size int) []byte {
	if !source.IsValid() || !l.wildcard() || size == 0 && padsEmpty {
		return nil
	}
	if source != l.source {
		l.source = source
		if source.Is4() {
			l.control = (&ipv4.ControlMessage{Src: source.AsSlice()}).Marshal()
		} else {
			l.control = (&ipv6.ControlMessage{Src: source.AsSlice()}).Marshal()
		}
	}
	return l.control
}

func (l *portableLink) Arm(w *Waker) bool {
	if l.pending() {
		time.AfterFunc(portablePatience, w.Wake)
	}
	l.waker.Store(w)
	// With every slot lent, the reader cannot go on until the next Recv.
	return len(l.filled) > 0 || len(l.lent) == portableSlots || l.readErr.Load() != nil
}

func (l *portableLink) MaxPayload(r Route) int {
	return limitPayload(l.mayFragment, r.Peer.Addr(), l.interfaces.maxPayload(r.Peer.Addr()))
}

func (l *portableLink) setMembership(group netip.Addr, iface string, join bool) (err error) {
	var ifi *net.Interface
	if iface != "" {
		ifi, err = net.InterfaceByName(iface)
		if err != nil {
			return fmt.Errorf("interface %q: %w", iface, err)
		}
	}
	var conn interface {
		JoinGroup(*net.Interface, net.Addr) error
		LeaveGroup(*net.Interface, net.Addr) error
	} = ipv6.NewPacketConn(l.conn)
	if group.Is4() {
		conn = ipv4.NewPacketConn(l.conn)
	}
	if join {
		return conn.JoinGroup(ifi, &net.UDPAddr{IP: group.AsSlice()})
	}
	return conn.LeaveGroup(ifi, &net.UDPAddr{IP: group.AsSlice()})
}

func (l *portableLink) Info() LinkInfo   { return l.info }
func (l *portableLink) Stats() LinkStats { return *l.stats }

func (*portableLink) WatchICMP(func(ICMPError, []byte)) {}

func (*portableLink) Vacate([]Route) (func(Route), error) {
	return nil, fmt.Errorf("portable sockets cannot vacate their port: %w", errors.ErrUnsupported)
}

func (l *portableLink) Close() error {
	l.release()
	close(l.free)
	defer l.reading.Wait()
	return l.conn.Close()
}

// winsockErrnos gives the constants of package syscall for the numbers in
// winerror.h. On Windows those constants are invented, and no call returns them.
var winsockErrnos = map[syscall.Errno]syscall.Errno{
	10022: syscall.EINVAL,
	10040: syscall.EMSGSIZE,
	10048: syscall.EADDRINUSE,
	10049: syscall.EADDRNOTAVAIL,
	10051: syscall.ENETUNREACH,
	10055: syscall.ENOBUFS,
	10065: syscall.EHOSTUNREACH,
}

// translateWinsock makes the error of a bind or a send match the same constants
// on every system. No other system has errors with these numbers.
func translateWinsock(err error) error {
	number, _ := errors.AsType[syscall.Errno](err)
	if errno, ok := winsockErrnos[number]; ok {
		return winsockError{err, errno}
	}
	return err
}

// A winsockError reads as the error that it wraps, and also matches errno.
type winsockError struct {
	error
	errno syscall.Errno
}

func (e winsockError) Unwrap() []error { return []error{e.error, e.errno} }
