package hostnet

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// A Network is a network namespace. Its owner makes one call at a time.
type Network struct {
	fd int // -1 without /proc: the process is then taken to have one namespace
	id ID
}

// CurrentID identifies the calling thread's namespace. It is zero without /proc.
func CurrentID() ID {
	var st unix.Stat_t
	_ = unix.Stat(threadNamespace, &st)
	return ID(st.Ino)
}

// Current returns the calling thread's namespace, and holds a descriptor until Close.
func Current() *Network {
	fd, err := unix.Open(threadNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &Network{fd: -1}
	}
	return &Network{fd: fd, id: CurrentID()}
}

// Do runs f in the namespace.
func (n *Network) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if here := CurrentID(); n.fd < 0 || here == 0 || here == n.id {
		return f()
	}
	done := make(chan error)
	go func() { done <- n.visit(f) }()
	return <-done
}

// visit takes its goroutine's thread into the namespace and back. If it cannot
// return, the thread stays locked and so ends with the goroutine.
func (n *Network) visit(f func() error) error {
	runtime.LockOSThread()
	home := Current()
	defer home.Close()
	if err := unix.Setns(n.fd, unix.CLONE_NEWNET); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the link's network namespace: %w", err)
	}
	err := f()
	if unix.Setns(home.fd, unix.CLONE_NEWNET) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// Close frees the descriptor.
func (n *Network) Close() {
	if n.fd >= 0 {
		_ = unix.Close(n.fd)
		n.fd = -1
	}
}
