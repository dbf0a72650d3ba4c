package main

import (
	"cmp"
	"os"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/udpfab/udpfab/internal/testnet"
)

// chooseCongestionControl names TCP's algorithm in every route of both hosts,
// so that no socket of any program takes the system's default.
func (t *trial) chooseCongestionControl() {
	algorithm := cmp.Or(t.contender.congestionControl, "cubic")
	for _, host := range []*testnet.Host{t.client, t.server} {
		host.Do(func() {
			inAnyTable := &netlink.Route{Table: syscall.RT_TABLE_UNSPEC}
			routes, err := netlink.RouteListFiltered(netlink.FAMILY_V4, inAnyTable, netlink.RT_FILTER_TABLE)
			t.check("list the routes", err)
			for _, route := range routes {
				route.Congctl, route.Flags = algorithm, 0
				t.check("choose "+algorithm+" for a route", netlink.RouteReplace(&route))
			}
		})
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
