package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestSeveralHosts(t *testing.T) {
	t.Parallel()
	first, second, dead := serveLoopback(t), serveLoopback(t), silentAddr(t)
	invoke(t, "-i 1ms", first, second).want(0, first+"      5        5", second).fits()

	long := strings.Repeat("very-long-name.", 5) + "invalid"
	file := tempFile(t, strings.Join([]string{dead, second, long, first}, "\r\n"))
	invoke(t, "-c 1 -W 2 --hosts", file, first).want(exitPeer, "2 of 4 hosts failed", "failed: ", `is "rxdping serve`)
	o := invoke(t, "ping -c 1 -W 2 --json --hosts", file, first).want(exitPeer)
	var got []string
	for _, row := range o.objects("host") {
		got = append(got, fmt.Sprint(row["host"], " ", row["received"], " ", row["error"] != nil, " ", row["server_version"] != nil))
	}
	want := []string{first + " 1 false true", dead + " 0 true false", second + " 1 false true", long + " 0 true false"}
	if s := o.summary(); !slices.Equal(got, want) || s["hosts"] != 4.0 || s["failed_hosts"] != 2.0 {
		o.fail("got the rows %q, want %q", got, want)
	}
}

var hostsFiles = map[string]string{
	"plain":              "10.0.0.1\nnode2:9000\n[fd00::3]:7471\n",
	"Notepad":            "\ufeff10.0.0.1\r\nnode2:9000\r\n[fd00::3]:7471",
	"PowerShell":         inUTF16(binary.LittleEndian, "\ufeff10.0.0.1\r\nnode2:9000\r\n[fd00::3]:7471\r\n"),
	"untidy":             "# rack 1\n\n  10.0.0.1\u00a0 # first\n\t\nnode2:9000,\r\"[fd00::3]:7471\";;\n,,\n",
	"one line":           "10.0.0.1:7471, node2:9000 [fd00::3]:7471\n",
	"MPI":                "10.0.0.1 slots=4\nnode2:9000 slots=4 max_slots=8\n[fd00::3]:7471\n",
	"Ansible and ssh":    "[web]\nroot@10.0.0.1\nnode2:9000 ansible_user=x\n[db]\n[fd00::3]:7471\n",
	"/etc/hosts":         "10.0.0.1\tnode1 node1.example\nnode2:9000\n[fd00::3]:7471 node3\n",
	"ports apart":        "10.0.0.1 7471\nnode2,9000\nfd00::3 7471 slots=4\n",
	"Ansible's sections": "[all:vars]\nx=1\n[web]\n10.0.0.1\n[web:children]\ndb\n[db]\nnode2:9000\n[fd00::3]\n[db:vars]\ny = 2\n",
	"one column":         "Host\n10.0.0.1\nnode2:9000\n[fd00::3]:7471\n",
	"CSV":                "Rack,Hostname,Note\n#1,,\n1,10.0.0.1,\"old, slow\"\n2, node2:9000 ,\n,,\n2,[fd00::3]:7471,x\n",
	"Excel's CSV":        "sep=;\r\n\"IP Address\";\"Port\"\r\n10.0.0.1;\r\nnode2;9000\r\nfd00::3;7471\r\n",
	"tabs":               "note\thost\n\t10.0.0.1\nin rack 2\tnode2:9000\n\t[fd00::3]:7471\n",
	"aligned by spaces":  "NAME  IP\na     10.0.0.1\nb     node2:9000\nc     [fd00::3]:7471\n",
}

func TestHostsFiles(t *testing.T) {
	for name, file := range hostsFiles {
		hosts, err := parseHosts([]byte(file))
		var got []string
		for _, h := range hosts {
			host, port, _ := splitAddress(h)
			got = append(got, fmt.Sprint(host, " ", port))
		}
		if err != nil || !slices.Equal(got, []string{"10.0.0.1 7471", "node2 9000", "fd00::3 7471"}) {
			t.Errorf("%s: %q, %v", name, hosts, err)
		}
	}
	for file, want := range map[string]string{
		"":                                  "no host",
		"host\n":                            "no host",
		"a\n\nb c\n":                        `line 3, "b c": it is not clear`,
		"a\n10.0.0.256\n":                   "line 2",
		"10.0.0.1 99999\n":                  "port",
		"10.0.0.1:1 2\n":                    "line 1",
		"10.0.0.1 a 7001\n":                 "whose port",
		"a\nb:99999\n":                      "port",
		"rack,host\n1,\n":                   "column 2 has no host",
		"a\n\x1b[2J\n":                      `\x1b`,
		"a\nnode[1-4]\n":                    "line 2",
		strings.Repeat("a\n", maxHostsFile): "over the limit",
	} {
		if hosts, err := parseHosts([]byte(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q gave %q, %v; want an error with %q", file, hosts, err, want)
		}
	}
}

func FuzzHostsFile(f *testing.F) {
	for _, file := range hostsFiles {
		f.Add([]byte(file))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		hosts, err := parseHosts(file)
		if (err == nil) != (len(hosts) > 0) {
			t.Fatalf("%q, %v", hosts, err)
		}
		for _, host := range hosts {
			if err := checkHost(host); err != nil {
				t.Fatalf("%q was accepted: %v", host, err)
			}
		}
	})
}

func TestSpellingsOfOneHostAreTestedOnce(t *testing.T) {
	hosts, err := new(hostsFlags).list(nil, []string{"10.0.0.1", "10.0.0.1:7471", "10.0.0.1:1", "a", "A:7471", "::1", "[0::1]:7471"})
	if err != nil || !slices.Equal(hosts, []string{"10.0.0.1", "10.0.0.1:1", "a", "::1"}) {
		t.Errorf("got %q, %v", hosts, err)
	}
}

// This test replaces the process's resolver, so it must not be parallel.
func TestTheTimeoutBoundsALookUp(t *testing.T) {
	usual := net.DefaultResolver
	defer func() { net.DefaultResolver = usual }()
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}}
	start := time.Now()
	_, err := family{}.lookUp(t.Context(), "silent.invalid", "", time.Second)
	took := time.Since(start)
	if err == nil || took > 4*time.Second {
		t.Errorf("got %v after %v", err, took)
	}
}
