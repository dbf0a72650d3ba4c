package hostnet

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// A Network is a network namespace. Its owner makes one call at a time.
type Network struct {
	fd    int // -1 without /proc: the process is then taken to have one namespace
	inode uint64
}

// Current returns the calling thread's namespace, and holds a descriptor until Close.
func Current() *Network {
	fd, err := unix.Open(threadNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &Network{fd: -1}
	}
	var st unix.Stat_t
	_ = unix.Fstat(fd, &st) // cannot fail on an open descriptor
	return &Network{fd: fd, inode: st.Ino}
}

// ID tells the namespace from all others that exist.
func (n *Network) ID() uint64 { return n.inode }

// Do runs f in the namespace.
func (n *Network) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var st unix.Stat_t
	if n.fd < 0 || unix.Stat(threadNamespace, &st) != nil || st.Ino == n.inode {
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
