package main

import (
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
		route := &netlink.Route{LinkIndex: from.Index, Scope: netlink.SCOPE_LINK}
		if from == to {
			route = &netlink.Route{LinkIndex: 1, Table: syscall.RT_TABLE_LOCAL, Type: syscall.RTN_LOCAL, Scope: netlink.SCOPE_HOST}
		}
		route.Dst, route.Congctl = netlink.NewIPNet(t.addrOf(to).AsSlice()), "cubic"
		var err error
		from.Do(func() { err = netlink.RouteReplace(route) })
		t.check("choose cubic for a route", err)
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
