package main

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

func meshLink(rows []object, from, to int) object {
	return rows[from]["links"].([]any)[to].(map[string]any)
}

func TestMesh(t *testing.T) {
	t.Parallel()
	secret := newSecretFile(t)
	first, wait := background(t, "serve 127.0.0.1:0 --secret-file", secret)
	second := serveLoopback(t, "--secret-file", secret)
	invoke(t, "mesh -c 3 -W 20 --secret-file", secret, first, second).want(0, "Median round trip", "Loss in %", "2 tested", "0 down").fits()

	stranger, waitStranger := background(t, "serve 127.0.0.1:0 --secret-file", newSecretFile(t))
	open, waitOpen := background(t, "serve 127.0.0.1:0")
	hosts := []string{first, second, stranger, open, silentAddr(t), "nosuch.invalid"}
	o := invoke(t, "mesh -c 3 -W 3 --json --secret-file", secret, "--hosts", tempFile(t, strings.Join(hosts, "\n")))
	rows := o.want(exitPeer, "4 of 6 hosts failed", `is "rxdping serve `+strings.TrimPrefix(hosts[4], "127.0.0.1:")).objects("mesh")
	for to, want := range []string{"self", "", "down", "down", "down", "untested"} {
		if link := meshLink(rows, 0, to); want != "" && link["state"] != want || want == "" && link["received"] != 3.0 {
			o.fail("the link to host %d is %v", to+1, link)
		}
	}
	if s := o.summary(); fmt.Sprint(s["bad_hosts"]) != fmt.Sprint(hosts[2:]) || rows[0]["server_version"] != diag.Version() {
		o.fail("want the last four hosts blamed")
	}
	for _, outsider := range []outcome{waitStranger(true), waitOpen(true)} {
		if outsider.objects("test") != nil || outsider.objects("mesh_request") != nil || outsider.objects("refused") == nil {
			outsider.fail("a server without the secret took part")
		}
	}
	if server := wait(true); len(server.objects("mesh_request")) != 2 {
		server.fail("want a line for each mesh")
	}
}

// fakeMatrix returns a mesh of good links, as change leaves them.
func fakeMatrix(n int, change func(from, to int, l *diag.MeshLink)) *matrix {
	names, rows := make([]string, n), make([]diag.MeshHost, n)
	for from := range n {
		names[from] = fmt.Sprintf("storage-node-%03d.rack.example", from+1)
		rows[from].Links = make([]*diag.MeshLink, n)
		for to := range n {
			if to != from {
				l := &diag.MeshLink{Sent: 100, Received: 100, Median: diag.Micros(100 + from + to)}
				l.Write, l.MaxPayload = millisecond, 8972-20*(to%2)
				change(from, to, l)
				rows[from].Links[to] = l
			}
		}
	}
	return newMatrix(names, rows)
}

func TestMeshFindings(t *testing.T) {
	for name, c := range map[string]struct {
		hosts     int
		change    func(from, to int, l *diag.MeshLink)
		wantHosts []int
		wantLinks int
	}{
		"healthy": {100, func(_, _ int, l *diag.MeshLink) { l.Loss = 1.0 / (100 + 1) }, nil, 0},
		"a host that loses what it sends": {100, func(from, _ int, l *diag.MeshLink) {
			if from == 41 {
				l.Loss = 5.0 / (100 + 5)
			}
		}, []int{41}, 0},
		"a slow host of three": {3, func(from, to int, l *diag.MeshLink) {
			if from == 2 || to == 2 {
				l.Median = 20 * millisecond
			}
		}, []int{2}, 0},
		"a host with a small MTU": {10, func(from, to int, l *diag.MeshLink) {
			if from == 4 || to == 4 {
				l.MaxPayload = 1472
			}
		}, []int{4}, 0},
		"a host with a slow link": {10, func(from, to int, l *diag.MeshLink) {
			if from == 4 || to == 4 {
				l.Write = 9 * millisecond
			}
		}, []int{4}, 0},
		"a closed port and a bad link": {10, func(from, to int, l *diag.MeshLink) {
			if to == 3 || from == 5 && to == 6 {
				*l = diag.MeshLink{Error: "no answer"}
			}
		}, []int{3}, 1},
		"two halves": {6, func(from, to int, l *diag.MeshLink) {
			if from/3 != to/3 {
				*l = diag.MeshLink{Error: "no answer"}
			}
		}, nil, 18},
		"loss everywhere": {5, func(_, _ int, l *diag.MeshLink) { l.Loss = 5.0 / (100 + 5) }, nil, 20},
	} {
		if got := fakeMatrix(c.hosts, c.change); !slices.Equal(got.badHosts, c.wantHosts) || len(got.badLinks) != c.wantLinks {
			t.Errorf("%s: hosts %v and %d links, want %v and %d", name, got.badHosts, len(got.badLinks), c.wantHosts, c.wantLinks)
		}
	}
}

func TestASlowWayInIsBlamedAlone(t *testing.T) {
	m := fakeMatrix(5, func(from, to int, l *diag.MeshLink) {
		switch {
		case to == 3:
			l.Write = diag.Micros(90+from) * millisecond
		case from == 3: // Its acks wait behind the writes to it.
			l.Write, l.Unfinished = diag.Micros(200-45*to)*millisecond, to == 0
		}
	})
	want := "0 from it and 4 to it, such as " + m.describeName(4) + " to " + m.describeName(3)
	if got := m.describeHost(3); !slices.Equal(m.badHosts, []int{3}) || !strings.Contains(got, want) {
		t.Errorf("the bad hosts are %v: %s", m.badHosts, got)
	}
}

func TestAOneWayBlockIsDescribed(t *testing.T) {
	m := fakeMatrix(2, func(from, _ int, l *diag.MeshLink) {
		*l = diag.MeshLink{Error: "no answer", Arrived: from == 0}
	})
	if got := m.describeLink(m.rows[0].Links[1]); !strings.Contains(got, "the block is from "+m.describeName(1)+" to "+m.describeName(0)) {
		t.Error(got)
	}
}

func TestAMatrixOfAnySizeFits(t *testing.T) {
	for _, n := range []int{5, maxFigureHosts, maxFigureHosts + 1, 56, 57, 100, 300} {
		m := fakeMatrix(n, func(from, to int, l *diag.MeshLink) {
			switch {
			case from == 0 && to == n-1:
				l.Loss = 25.0 / (100 + 25)
			case from == 2:
				l.Median = 1234 * millisecond
			}
		})
		m.rows[3].Error = strings.Repeat("a long reason ", 10)
		m.badHosts = append(m.badHosts, 3)
		var b bytes.Buffer
		newPrinter(&b, &b).printMatrix(m)
		o := outcome{t: t, stdout: b.String()}
		o.want(0, "bad host      storage-node-003", "bad link      storage-node-001", "20.0%").fits()
		if n <= maxFigureHosts {
			o.want(0, " 1234*", " 20*\n")
		} else {
			o.want(0, "sssss", ".L\n")
		}
	}
}
