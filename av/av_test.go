package av_test

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
)

func peer(n int) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uint16(1+n))
}

func TestAgainstModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		v, live, removed := av.New(), map[netip.AddrPort]av.Addr{}, map[av.Addr]bool{av.Any: true}
		addrs := rapid.Map(rapid.IntRange(0, 5), peer)
		t.Repeat(map[string]func(*rapid.T){
			"insert": func(t *rapid.T) {
				addr := addrs.Draw(t, "addr")
				h, err := v.Insert(addr)
				if old, ok := live[addr]; err != nil || removed[h] || ok && h != old {
					t.Fatalf("Insert = %d, %v; it had %d", h, err, old)
				}
				live[addr] = h
			},
			"remove": func(t *rapid.T) {
				addr := addrs.Draw(t, "addr")
				h, ok := live[addr]
				if err := v.Remove(h); ok != (err == nil) || !ok && !errors.Is(err, av.ErrUnknown) {
					t.Fatalf("Remove(%d): %v", h, err)
				}
				delete(live, addr)
				removed[h] = true
			},
			"": func(t *rapid.T) {
				for addr, h := range live {
					if got, ok := v.Lookup(h); !ok || got != addr {
						t.Fatalf("Lookup(%d) = %v, want %v", h, got, addr)
					}
				}
				for h := range removed {
					if got, ok := v.Lookup(h); ok {
						t.Fatalf("the removed handle %d names %v", h, got)
					}
				}
				if v.Len() != len(live) {
					t.Fatalf("Len = %d, want %d", v.Len(), len(live))
				}
			},
		})
	})
}

func TestResolve(t *testing.T) {
	v := av.New()
	want, _ := v.Insert(peer(8))
	for _, name := range []string{"127.0.0.1:9", "[::ffff:127.0.0.1]:9", "localhost:9"} {
		if h, err := v.Resolve(t.Context(), name); h != want {
			t.Errorf("Resolve(%q) = %d, %v; want %d", name, h, err, want)
		}
	}
	for name, cause := range map[string]string{
		"127.0.0.1": "missing port", ":9": "missing host", "127.0.0.1:0": "port 0",
		"0.0.0.0:9": "wildcard", "[::]:9": "wildcard", "127.0.0.1:65536": "invalid port",
	} {
		if h, err := v.Resolve(t.Context(), name); h != av.Any || err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("Resolve(%q) = %d, %v; want %q", name, h, err, cause)
		}
	}
	if _, err := v.Insert(netip.AddrPort{}); err == nil {
		t.Error("the zero address was inserted")
	}
}

func TestContexts(t *testing.T) {
	v := av.New()
	h, _ := v.Insert(peer(0))
	c := h.WithContext(7).WithContext(255)
	if addr, _ := v.Lookup(c); addr != peer(0) || c.Context() != 255 || h.Context() != 0 || c.WithContext(0) != h {
		t.Errorf("%#x names context %d of %v", c, c.Context(), addr)
	}
}

func TestStrangers(t *testing.T) {
	v := av.New()
	table := (*addrtab.Table)(v)
	anyName := func(addrtab.Entry) bool { return true }
	first, second := table.Meet(peer(0), anyName), table.Meet(peer(0), anyName)
	if first == second || table.Inserted(peer(0)) != 0 {
		t.Fatalf("two sessions have handles %d and %d", first, second)
	}
	table.Forget(first)
	kept, _ := v.Insert(peer(0))
	table.Forget(second)
	if _, ok := v.Lookup(kept); !ok || uint64(kept) != second || table.Meet(peer(0), anyName) != second || v.Len() != 1 {
		t.Errorf("inserting a stranger gave %d, want its handle %d for good; Len = %d", kept, second, v.Len())
	}
}

func TestConcurrentInsertsAgree(t *testing.T) {
	v := av.New()
	var handles [4][100]av.Addr
	var wg sync.WaitGroup
	for g := range handles {
		wg.Go(func() {
			for i := range handles[g] {
				handles[g][i], _ = v.Insert(peer(i))
			}
		})
	}
	wg.Wait()
	for g := range handles {
		if handles[g] != handles[0] || v.Len() != 100 {
			t.Fatalf("goroutine %d has other handles; Len = %d", g, v.Len())
		}
	}
}
