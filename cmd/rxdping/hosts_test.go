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
	"plain":                  "10.0.0.1\nnode2:9000\n[fd00::3]:7471\n",
	"Notepad":                "\ufeff10.0.0.1\r\nnode2:9000\r\n[fd00::3]:7471",
	"PowerShell":             inUTF16(binary.LittleEndian, "\ufeff10.0.0.1\r\nnode2:9000\r\n[fd00::3]:7471\r\n"),
	"untidy":                 "# rack 1\n\n  10.0.0.1\u00a0 # first\n\t\nnode2:9000,\r\"[fd00::3]:7471\";;\n,,\n",
	"one line":               "10.0.0.1:7471, node2:9000 [fd00::3]:7471\n",
	"MPI":                    "10.0.0.1 slots=4\nnode2:9000 slots=4 max_slots=8\n[fd00::3]:7471\n",
	"Ansible and ssh":        "[web]\nroot@10.0.0.1\nnode2:9000 ansible_user=x\n[db]\n[fd00::3]:7471\n",
	"/etc/hosts":             "10.0.0.1\tnode1 node1.example\nnode2:9000\n[fd00::3]:7471 node3\n",
	"ports apart":            "10.0.0.1 7471\nnode2,9000\nfd00::3 7471 slots=4\n",
	"Ansible's sections":     "[all:vars]\nx=1\n[web]\n10.0.0.1\n[web:children]\ndb\n[db]\nnode2:9000\n[fd00::3]\n[db:vars]\ny = 2\n",
	"Ansible's aliases":      "[web]\n;old\na ansible_host=10.0.0.1 args='-o x'\nnode2:9000\nc ansible_host = fd00::3 ip=10.9.9.9\n",
	"a system's /etc/hosts":  "127.0.0.1 localhost\n127.0.1.1 me\n::1 localhost ip6-loopback\nff02::1 ip6-allnodes\n10.0.0.1 node\nnode2:9000\nfd00::3 c.lab c\n",
	"appended by PowerShell": "10.0.0.1\r\nnode2:9000\r\n" + inUTF16(binary.LittleEndian, "fd00::3\r\n"),
	"a heading and a list":   "Host name\n10.0.0.1,node2:9000,fd00::3\n",
	"a heading and ports":    "Node\n-----\nroot@10.0.0.1\nnode2 9000\nfd00::3 slots = 4\n",
	"comments in a table":    "Rack #,Host\nrack #1,10.0.0.1 # old\n2,root@node2:9000\n3,fd00::3\n",
	"kubectl's pods":         "NAME   RESTARTS     IP         NOMINATED NODE\na      2 (3h ago)   10.0.0.1   <none>\nb      0            node2:9000   <none>\nc      0            fd00::3    <none>\n",
	"kubectl":                "NAME STATUS INTERNAL-IP OS-IMAGE\na Ready 10.0.0.1 Debian 13\nb Ready node2:9000 <none>\nc Ready fd00::3 x\n",
	"one column":             "Host\n10.0.0.1\nnode2:9000\n[fd00::3]:7471\n",
	"CSV":                    "Rack,Hostname,Note\n#1,,\n1,10.0.0.1,\"old, slow\"\n2, node2:9000 ,\n,,\n2,[fd00::3]:7471,x\n",
	"Excel's CSV":            "sep=;\r\n\"IP Address\";\"Port\"\r\n10.0.0.1;\r\nnode2;9000\r\nfd00::3;7471\r\n",
	"tabs":                   "note\thost\n\t10.0.0.1\nin rack 2\tnode2:9000\n\t[fd00::3]:7471\n",
	"aligned by spaces":      "NAME  IP\na     10.0.0.1\nb     node2:9000\nc     [fd00::3]:7471\n",
}

func TestHostsFiles(t *testing.T) {
	for name, file := range hostsFiles {
		hosts, err := parseHosts(linesOf(t, file))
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
		"":                                     "no host",
		"host\n":                               "no host",
		"a\n\nb c\n":                           `line 3, "b c": it is not clear`,
		"a\n10.0.0.256\n":                      "line 2",
		"10.0.0.1 99999\n":                     "port",
		"10.0.0.1:1 2\n":                       "line 1",
		"10.0.0.1 a 7001\nb\n":                 "not clear",
		"10.0.0.1 a b\n10.0.0.3\n":             "not clear",
		"a port=7001\n":                        "port= may say",
		"a\nb Host = c\n":                      "Host= may say",
		"10.0.0.1-4\n":                         "192.0.2.[1-4]",
		"10.0.0.1-10.0.0.4:7001\n":             "192.0.2.[1-4]",
		"10.0.0.1 a b\n":                       "not clear",
		"10.0.0.1,a\n10.0.0.2,b\n":             "not clear",
		"Host a\n HostName 10.0.0.1\n":         "ssh",
		"a slots=1 b slots=1\nc\n":             "not clear",
		"a:4\nb:4\n":                           "slots",
		"a[1-2]:4\n":                           "slots",
		"a 16\nb 16\n":                         "slots",
		"rack,host\n1,a,b\n":                   "3 cells",
		"rack host\nrack a b\n":                "3 cells",
		"a" + strings.Repeat(" 7001", 100_000): "line 1",
		"a[3-1]\n":                             "must count up",
		"a[1-9999]\n":                          "must count up",
		"a[0-999][0-999][0-999]\n":             "may list",
		inUTF16(binary.LittleEndian, "\ufeffa\r\n") + "node02\r\n": "line 2",
		"a\nb:99999\n":    "port",
		"rack,host\n1,\n": "column 2 has no host",
		"a\n\x1b[2J\n":    `\x1b`,
		"a\nnode[a-d]\n":  "range",
	} {
		if hosts, err := parseHosts(linesOf(t, file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q gave %q, %v; want an error with %q", file, hosts, err, want)
		}
	}
}

func TestHostRanges(t *testing.T) {
	for file, want := range map[string]string{
		"node\nnode1\n10-0-0-1":     "node node1 10-0-0-1",
		"node[08-10]":               "node08 node09 node10",
		"[gpu]\nnode[1:2].lab":      "node1.lab node2.lab",
		"n[9-10,12],m 7001":         "n9 n10 n12 m:7001",
		"r[1-2]n[1-2]:7001":         "r1n1:7001 r1n2:7001 r2n1:7001 r2n2:7001",
		"10.0.0.[1-2] 7001\n[1::2]": "10.0.0.1:7001 10.0.0.2:7001 [1::2]",
		"10.0.0.1,a,b":              "10.0.0.1 a b",
		"host,port\na[1-2],443":     "a1:443 a2:443",
	} {
		if hosts, err := parseHosts(linesOf(t, file)); err != nil || strings.Join(hosts, " ") != want {
			t.Errorf("%q gave %q, %v; want %s", file, hosts, err, want)
		}
	}
}

func FuzzHostsFile(f *testing.F) {
	for _, file := range hostsFiles {
		f.Add([]byte(file))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		hosts, err := parseHosts(linesOf(t, string(file)))
		if (err == nil) != (len(hosts) > 0) {
			t.Fatalf("%q, %v", hosts, err)
		}
		for _, host := range hosts {
			if _, err := parseHost(host); err != nil {
				t.Fatalf("%q was accepted: %v", host, err)
			}
		}
	})
}

func TestSpellingsOfOneHostAreTestedOnce(t *testing.T) {
	hosts, err := listHosts([]string{"10.0.0.1", "10.0.0.1:7471", "10.0.0.1:1", "a", "A:7471", "::1", "[0::1]:7471"}, "")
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
