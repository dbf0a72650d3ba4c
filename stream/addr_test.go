package stream

import (
	"net/netip"
	"testing"
)

func TestEachConnectionOfAHostHasItsOwnAddress(t *testing.T) {
	for _, name := range []string{"192.0.2.1", "2001:db8::1", "fe80::1%eth0"} {
		var table labelTable
		host, live := netip.MustParseAddr(name), make(map[string]label)
		take := func() {
			l := table.take(host)
			addr := labelledAddr(host, l.number)
			if _, taken := live[addr.String()]; taken || addr.Port < 1<<16-portCount || !addr.IP.Equal(host.AsSlice()) {
				t.Fatalf("with %d connections, another got the address %v", len(live), addr)
			}
			if len(live) < portCount && addr.Zone != host.Zone() {
				t.Fatalf("a connection got %v while ports were free", addr)
			}
			live[addr.String()] = l
		}
		for range 2*portCount + 10 {
			take()
		}
		for addr, l := range live {
			if len(live) > 100 {
				table.free(l)
				delete(live, addr)
			}
		}
		for range 1000 {
			take()
		}
		for _, l := range live {
			table.free(l)
		}
		if n := table.byHost.Len(); n != 0 {
			t.Errorf("the table remembers %d hosts that have no connection", n)
		}
	}
}

func TestAPortIsNotReusedUntilAllHaveBeen(t *testing.T) {
	var table labelTable
	host := netip.MustParseAddr("192.0.2.1")
	used := map[label]bool{table.take(host): true}
	for range portCount - 1 {
		l := table.take(host)
		if used[l] {
			t.Fatalf("a port came back after %d connections", len(used))
		}
		used[l] = true
		table.free(l)
	}
	if l := table.take(host); !used[l] {
		t.Errorf("got %v, want a port that has been freed", labelledAddr(host, l.number))
	}
}
