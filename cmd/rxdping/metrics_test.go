package main

import (
	"fmt"
	"io"
	"net"
	"regexp"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
)

func TestServesMetricsAndStripes(t *testing.T) {
	h := testnet.NewHost(t)
	server := h.Start(rxdping.Command("serve", "127.0.0.1:7471", "--metrics", "127.0.0.1:9471"))
	if line := server.ReadLine(); !strings.Contains(line, "metrics at http://127.0.0.1:9471/metrics") {
		t.Fatalf("it printed %q", line)
	}
	var conn net.Conn
	var err error
	h.Do(func() {
		invoke(t, "bw 127.0.0.1 --paths 3 -n 20M").want(0, "rail 0, port")
		invoke(t, "serve 127.0.0.1:7472 --metrics 127.0.0.1:9471").want(2, "--metrics", "in use")
		invoke(t, "bw 127.0.0.1 --paths 9").want(2, "outside 1 to 8")
		conn, err = net.Dial("tcp", "127.0.0.1:9471")
	})
	rxdtest.Must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET /metrics HTTP/1.0\r\n\r\n")
	page, err := io.ReadAll(conn)
	if err != nil || !regexp.MustCompile(`udpfab_operations_total\{kind="receive"\} [1-9]`).Match(page) {
		t.Errorf("%v: %s", err, page)
	}
}
