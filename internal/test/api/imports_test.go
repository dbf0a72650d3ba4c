package api_test

import (
	"slices"
	"strings"
	"testing"
)

// TestImportsRunOneWay names all that each public package may link, through any
// chain of imports: public packages below it, and other modules.
func TestImportsRunOneWay(t *testing.T) {
	const link = "av cq udpx golang.org/x/sys golang.org/x/net "
	allowed := map[string]string{
		"av":     "",
		"cq":     "av golang.org/x/sys",
		"udpx":   link,
		"rxd":    link + "github.com/flynn/noise golang.org/x/crypto",
		"stream": link + "rxd github.com/flynn/noise golang.org/x/crypto",
		"coll":   link + "rxd github.com/flynn/noise golang.org/x/crypto",
		"rpc":    link + "rxd github.com/flynn/noise golang.org/x/crypto",
		"grpcfab": link + "rxd rpc github.com/flynn/noise golang.org/x/crypto golang.org/x/text google.golang.org/grpc " +
			"google.golang.org/protobuf google.golang.org/genproto",
		"metrics": link + "rxd github.com/flynn/noise golang.org/x/crypto github.com/prometheus github.com/beorn7 github.com/cespare " +
			"github.com/matttproud github.com/golang/protobuf google.golang.org/protobuf",
		"inspect": link + "rxd github.com/flynn/noise golang.org/x/crypto",
		"shm":     link,
		"mrail":   link,
		"afxdp":   link + "github.com/cilium/ebpf github.com/vishvananda",
		"capture": link + "github.com/google/gopacket",
	}
	all := goList(t, "-json=ImportPath,Name,Deps", module+"...")
	for _, p := range slices.DeleteFunc(all, func(p listed) bool { return !p.public() }) {
		name := strings.TrimPrefix(p.ImportPath, module)
		list, ok := allowed[name]
		if !ok {
			t.Errorf("say here what %s may import", name)
		}
		delete(allowed, name)
		if slices.Contains(p.Deps, "net/http") && !slices.Contains([]string{"inspect", "metrics", "grpcfab"}, name) {
			t.Errorf("%s links net/http", name)
		}
		for _, dep := range p.Deps {
			host, _, _ := strings.Cut(dep, "/")
			dep, ours := strings.CutPrefix(dep, module)
			if standard := !strings.Contains(host, "."); standard || ours && isInternal("/"+dep) {
				continue
			}
			under := func(root string) bool { return strings.HasPrefix(dep+"/", root+"/") }
			if !slices.ContainsFunc(strings.Fields(list), under) {
				t.Errorf("%s links %s", name, dep)
			}
		}
	}
	if len(allowed) > 0 {
		t.Errorf("these were not listed: %v", allowed)
	}
}

// TestProtocolsHaveNoSockets keeps the wires fit for the simulator.
func TestProtocolsHaveNoSockets(t *testing.T) {
	all := goList(t, "-json=ImportPath,Imports", module+"rxd/internal/...", module+"internal/wire", module+"internal/wire/fiwire")
	if len(all) < 3 {
		t.Fatalf("listed %d packages", len(all))
	}
	for _, p := range all {
		for _, banned := range []string{"os", "golang.org/x/sys/unix", module + "internal/hostnet", module + "internal/progress", module + "rxd"} {
			if slices.Contains(p.Imports, banned) {
				t.Errorf("%s imports %s", p.ImportPath, banned)
			}
		}
		// This one uses package net only for its errors.
		namesErrors := p.ImportPath == module+"rxd/internal/channel"
		if slices.Contains(p.Imports, "net") && !namesErrors {
			t.Errorf("%s imports net, with which it could open a socket", p.ImportPath)
		}
	}
}
