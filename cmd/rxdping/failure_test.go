package main

import (
	"net"
	"runtime"
	"testing"
)

func TestDatagramsRefusePaths(t *testing.T) {
	t.Parallel()
	invoke(t, "bw --dgram --paths 2 -W 0.1", silentAddr(t)).want(2, "--dgram cannot use --paths")
}

func TestDatagramsReportAClosedPort(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux passes on ICMP errors")
	}
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	addr := conn.LocalAddr().String()
	conn.Close()
	invoke(t, "-c 1 -W 0.3 --dgram", addr).want(exitPeer, "says by ICMP", "is closed")
}

func TestAFailedHandshakeAlwaysSaysNotSent(t *testing.T) {
	t.Parallel()
	p := newPKI(t)
	p.issue("stale", ed25519Key, "ca", onLoopback, "-days -1")
	p.issue("client", ed25519Key, "ca", onLoopback, "")
	addr, wait := background(t, p.as("stale", "serve 127.0.0.1:0")...)
	for range 60 {
		invoke(t, p.as("client", "-c 1", addr)...).want(exitPeer, "not sent")
	}
	wait(true)
}
