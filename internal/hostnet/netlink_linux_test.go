package hostnet_test

import (
	"net"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func TestNewsReportsALossAndGoesOn(t *testing.T) {
	h := testnet.NewPair(t, testnet.Config{}).A
	addRoutes := func(first, n int) {
		for i := first; i < first+n; i++ {
			to := &net.IPNet{IP: net.IPv4(172, 16, byte(i>>8), byte(i)), Mask: net.CIDRMask(32, 32)}
			if err := netlink.RouteAdd(&netlink.Route{Dst: to, LinkIndex: h.Index}); err != nil {
				t.Fatal(err)
			}
		}
	}
	h.Do(func() {
		news, err := hostnet.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_ROUTE)
		if err != nil {
			t.Fatal(err)
		}
		defer news.Close()
		const flood = 2000
		addRoutes(0, flood)
		batches := make(chan []syscall.NetlinkMessage, flood)
		news.Follow(func(batch []syscall.NetlinkMessage) { batches <- batch })
		if batch := <-batches; batch != nil {
			t.Errorf("a flood gave %d events, and no word of a loss", len(batch))
		}
		addRoutes(flood, 1)
		if batch := <-batches; len(batch) != 1 || batch[0].Header.Type != unix.RTM_NEWROUTE {
			t.Errorf("one more route gave %d events", len(batch))
		}
	})
}
