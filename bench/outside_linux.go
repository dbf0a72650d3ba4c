package main

import (
	"net"
	"os"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/udpfab/udpfab/internal/testnet"
)

// routeWithCubic gives the two hosts routes to each other that choose CUBIC, for
// programs that take the system's default.
func (t *trial) routeWithCubic() {
	for from, to := range map[*testnet.Host]*testnet.Host{t.client: t.server, t.server: t.client} {
		var err error
		from.Do(func() {
			err = netlink.RouteReplace(&netlink.Route{
				LinkIndex: from.NICs[0].Index, Scope: netlink.SCOPE_LINK, Congctl: "cubic",
				Dst: &net.IPNet{IP: to.IPv4.AsSlice(), Mask: net.CIDRMask(32, 32)},
			})
		})
		if err != nil {
			t.Fatalf("choose cubic for a route: %v", err)
		}
	}
}

// loopbackWithCubic does the same for what the client's host sends to itself.
func (t *trial) loopbackWithCubic() {
	var err error
	t.client.Do(func() {
		err = netlink.RouteReplace(&netlink.Route{
			LinkIndex: 1, Table: syscall.RT_TABLE_LOCAL, Type: syscall.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Congctl: "cubic",
			Dst: &net.IPNet{IP: loopback.AsSlice(), Mask: net.CIDRMask(32, 32)},
		})
	})
	if err != nil {
		t.Fatalf("choose cubic for loopback: %v", err)
	}
}

// withOwnSysfs returns a command for a program that looks for interfaces in
// /sys, which otherwise lists the machine's and not those of its namespace.
func withOwnSysfs(path string, args ...string) *exec.Cmd {
	cmd := mountSysfsAndRun.Command(append([]string{path}, args...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS} // Go then makes its mounts private.
	return cmd
}

var mountSysfsAndRun = testnet.Register("own-sysfs", func(args []string) error {
	if err := syscall.Mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return os.NewSyscallError("mount /sys", err)
	}
	return syscall.Exec(args[0], args, os.Environ())
})
