package afxdp

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/netdev"
)

// privileges is what a thread may do, as far as AF_XDP cares.
type privileges struct {
	missing  []string // capabilities
	lockable int      // bytes
}

// currentPrivileges assumes the best of what it cannot find out.
func currentPrivileges() privileges {
	p := privileges{lockable: math.MaxInt}
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) != nil {
		return p
	}
	has := func(c int) bool { return caps[c/32].Effective&(1<<(c%32)) != 0 }
	if !has(unix.CAP_NET_RAW) {
		p.missing = append(p.missing, "CAP_NET_RAW")
	}
	if !has(unix.CAP_NET_ADMIN) {
		p.missing = append(p.missing, "CAP_NET_ADMIN")
	}
	if !has(unix.CAP_BPF) && !has(unix.CAP_SYS_ADMIN) {
		p.missing = append(p.missing, "CAP_BPF")
	}
	var limit unix.Rlimit
	if !has(unix.CAP_IPC_LOCK) && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		p.lockable = int(min(limit.Cur, math.MaxInt))
	}
	return p
}

// check names what the thread lacks to lock memory bytes and use XDP.
func (p privileges) check(memory int) error {
	missing := p.missing
	if memory > p.lockable {
		missing = append(missing, fmt.Sprintf("CAP_IPC_LOCK or an RLIMIT_MEMLOCK of %d KiB (it is %d KiB)", memory>>10, p.lockable>>10))
	}
	if missing != nil {
		return fmt.Errorf("the process lacks %s: %w", strings.Join(missing, ", "), unix.EPERM)
	}
	return nil
}

// explainBind adds the likely cause to an error from binding the sockets.
func explainBind(err error, nic netdev.NIC, zeroCopy bool) error {
	switch {
	case errors.Is(err, unix.EAFNOSUPPORT):
		return unsupported("the kernel has no AF_XDP (CONFIG_XDP_SOCKETS), or a sandbox forbids it")
	case errors.Is(err, unix.ENOBUFS):
		return fmt.Errorf("%w (needs CAP_IPC_LOCK, or an RLIMIT_MEMLOCK that covers all of this user's processes)", err)
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("%w (another AF_XDP socket has the queue)", err)
	case zeroCopy && (errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)):
		return unsupported("%s refused zero-copy (%v)", driverName(nic), err)
	}
	return err
}

// explainLoad names what the kernel wanted. The eBPF library blames every EPERM
// on RLIMIT_MEMLOCK, which is a possible cause only before Linux 5.11.
func explainLoad(err error, release string) error {
	if errors.Is(err, unix.EACCES) {
		return fmt.Errorf("%w (an older kernel's verifier lets a program read packets only with CAP_PERFMON)", err)
	}
	if !errors.Is(err, unix.EPERM) {
		return err
	}
	needs := "CAP_BPF and CAP_NET_ADMIN outside any user namespace"
	if releaseBefore(release, 5, 11) {
		needs = "an RLIMIT_MEMLOCK of 1 MiB for each interface on Linux " + release + ", even as root; and " + needs
	}
	return fmt.Errorf("load the XDP program: %w (needs %s)", unix.EPERM, needs)
}

// explainAttach words a refusal that checkNative did not foresee. Drivers use
// the same few errnos for many causes, so it does not claim to know which.
func explainAttach(err error, nic netdev.NIC) error {
	switch {
	case errors.Is(err, unix.EBUSY), errors.Is(err, unix.EEXIST):
		return fmt.Errorf("another XDP program is attached, and is left in place: %w", unix.EBUSY)
	case errors.Is(err, unix.EOPNOTSUPP) && !nic.Advertised:
		return unsupported("%s has no native XDP, or none at the MTU of %d; Driver.Generic works without", driverName(nic), nic.MTU)
	case errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.ERANGE), errors.Is(err, unix.EINVAL):
		return fmt.Errorf("%s refused the XDP program: %w (dmesg may say why: the usual causes are the MTU of %d, "+
			"receive offloads and too many queues; Driver.Generic avoids them)", driverName(nic), err, nic.MTU)
	}
	return fmt.Errorf("attach the XDP program: %w", err)
}

// kernelRelease returns what "uname -r" prints.
func kernelRelease() string {
	var u unix.Utsname
	_ = unix.Uname(&u) // fails only for a bad pointer
	return unix.ByteSliceToString(u.Release[:])
}

// releaseBefore reports whether a kernel release is known to be older than the given one.
func releaseBefore(release string, major, minor int) bool {
	var a, b int
	_, err := fmt.Sscanf(release, "%d.%d", &a, &b)
	return err == nil && (a < major || a == major && b < minor)
}

func driverName(nic netdev.NIC) string {
	if nic.Driver == "" {
		return "the driver"
	}
	return "the " + nic.Driver + " driver"
}
