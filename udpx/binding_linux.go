package udpx

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A binding keeps a socket on the interface of a name. The kernel binds by
// index, so a socket goes deaf without a word when its interface is deleted and
// made again, as a VPN's or a container's is. A binding hears of that on a
// goroutine of its own, moves the socket, and joins the socket's groups again.
//
// The nil binding is that of a socket which has no interface.
type binding struct {
	name    string
	fd      int
	index   uint32
	move    func() error
	news    *os.File // a routing socket that reports on interfaces
	exited  chan struct{}
	failure atomic.Pointer[error]

	mu     sync.Mutex
	groups map[netip.Addr]struct{} // joined on the interface
}

// followInterface keeps fd, which is bound to the named interface, bound to it.
// It calls move for each new interface of that name, or else binds fd again. If
// that fails it calls wake, which must make the socket's reader look at err.
// It returns nil if there is no name, or no way to hear of interfaces.
func followInterface(fd uintptr, name string, move func() error, wake func()) *binding {
	if name == "" {
		return nil
	}
	news, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil
	}
	if unix.Bind(news, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}) != nil {
		_ = unix.Close(news)
		return nil
	}
	b := &binding{name: name, fd: int(fd), news: os.NewFile(uintptr(news), "netlink"), exited: make(chan struct{})}
	b.move = move
	if move == nil {
		b.move = func() error { return bindAgain(b.fd, name) }
	}
	b.groups = make(map[netip.Addr]struct{})
	b.index = b.currentIndex()
	go b.follow(wake)
	return b
}

// currentIndex returns zero while no interface has the name.
func (b *binding) currentIndex() uint32 {
	req, err := unix.NewIfreq(b.name)
	if err != nil || unix.IoctlIfreq(b.fd, unix.SIOCGIFINDEX, req) != nil {
		return 0
	}
	return req.Uint32()
}

func (b *binding) follow(wake func()) {
	defer close(b.exited)
	for {
		// Any news is a reason to look, so its content does not matter, nor its loss.
		if _, err := b.news.Read(make([]byte, 1)); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		if err := b.renew(); err != nil {
			err = fmt.Errorf("interface %q was made anew, and only a new socket can use it: %w", b.name, err)
			b.failure.Store(&err)
			wake()
			return
		}
	}
}

// rebind is a variable so that a test can lack the right to it.
var rebind = unix.BindToDevice

func bindAgain(fd int, name string) error {
	if err := rebind(fd, name); err != nil {
		return fmt.Errorf("binding again needs CAP_NET_RAW: %w", err)
	}
	return nil
}

func (b *binding) renew() error {
	index := b.currentIndex()
	if index == 0 || index == b.index {
		return nil
	}
	err := b.move()
	if errors.Is(err, unix.ENODEV) {
		return nil // It has gone again.
	}
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	old := b.index
	b.index = index
	for group := range b.groups {
		_ = setMembership(b.fd, group, old, false) // A socket may have only so many, even dead ones.
		err := setMembership(b.fd, group, index, true)
		if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EADDRINUSE) {
			return fmt.Errorf("join %v again: %w", group, err)
		}
	}
	return nil
}

// noteGroup records that the socket has joined a group, or left it.
func (b *binding) noteGroup(group netip.Addr, iface string, joined bool) {
	if b == nil || iface != "" && iface != b.name {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if joined {
		b.groups[group] = struct{}{}
	} else {
		delete(b.groups, group)
	}
}

// err returns why the socket is deaf for good, or nil.
func (b *binding) err() error {
	if b == nil || b.failure.Load() == nil {
		return nil
	}
	return *b.failure.Load()
}

// close must come before the socket's own.
func (b *binding) close() {
	if b != nil {
		_ = b.news.Close()
		<-b.exited
	}
}
