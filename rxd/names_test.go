package rxd_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/rxd"
)

// Two names lead to a server that has only one. In any order and at any time, the
// operations of each handle get the outcome of its own name.
func TestHandleKeepsItsOwnName(t *testing.T) {
	for _, kind := range []rxd.Kind{rxd.OpSend, rxd.OpRecv} {
		for _, names := range [][]string{{"web", "bank"}, {"bank", "web"}, {"web", ""}, {"", "web"}} {
			for _, gap := range []time.Duration{0, 30 * time.Microsecond, time.Second} {
				t.Run(fmt.Sprint(kind, names, gap), func(t *testing.T) {
					n := newSimNet(t)
					client, server := n.openAs("client"), n.open(rxd.Config{TLS: authority.Config("web")})
					handles := make(map[string]av.Addr)
					for _, name := range names {
						handles[name] = client.insertNamed(server, name)
						client.post(rxd.Op{Kind: kind, Peer: handles[name], Buf: make([]byte, 1), Context: name})
						n.Run(gap)
					}
					n.Run(time.Second)
					if kind == rxd.OpRecv {
						server.send(client, []byte{1})
					}
					for range names {
						entry := client.next()
						if right := entry.Context == "web"; right != (entry.Err == nil) || !right && !errors.Is(entry.Err, rxd.ErrUnreachable) {
							t.Errorf("the operation for %q ended with %v", entry.Context, entry.Err)
						}
					}
					for name, handle := range handles {
						if got := commonName(client.Endpoint, handle); (got != "") != (name == "web") {
							t.Errorf("the handle for %q has the certificate of %q", name, got)
						}
					}
					if _, open := client.PeerStats(handles["web"]); !open {
						t.Error("the wrong name has ended the session")
					}
				})
			}
		}
	}
}

func TestHandlesShareASessionThatHasBothNames(t *testing.T) {
	n := newSimNet(t)
	client, server := n.openAs("client"), n.open(rxd.Config{TLS: authority.Config("web", "bank")})
	web, bank := client.insertNamed(server, "web"), client.insertNamed(server, "bank")
	client.post(rxd.Op{Kind: rxd.OpSend, Peer: web})
	for i := range byte(3) {
		client.post(rxd.Op{Kind: rxd.OpSend, Peer: bank, Buf: []byte{i}})
	}
	client.succeeds(4)
	server.receives(nil)
	for i := range byte(3) {
		server.receives([]byte{i})
	}
	if web == bank || client.insertNamed(server, "bank") != bank || client.Stats().Peers != 1 {
		t.Errorf("the handles are %d and %d, with %d sessions", web, bank, client.Stats().Peers)
	}
}

// A stranger's message is waiting when its address is inserted under a name that it lacks.
func TestWaitingMessageDoesNotPassForAName(t *testing.T) {
	for _, ended := range []bool{false, true} {
		n := newSimNet(t)
		server, guest := n.openAs("server"), n.openAs("guest")
		guest.send(server, []byte("hi"))
		guest.succeeds(1)
		if ended {
			guest.Close()
			n.Run(time.Second)
		}
		bank := server.insertNamed(guest, "bank")
		server.post(rxd.Op{Kind: rxd.OpRecv, Peer: bank, Buf: make([]byte, 2)})
		if entry := server.next(); !errors.Is(entry.Err, rxd.ErrUnreachable) {
			t.Errorf("ended %v: a receive from the bank gave %q, %v", ended, entry.Buf, entry.Err)
		}
		if got := server.receives([]byte("hi")); got.Peer == bank || commonName(server.Endpoint, got.Peer) != "guest" {
			t.Errorf("ended %v: the message came from handle %d, and the bank has %d", ended, got.Peer, bank)
		}
	}
}

// The peer restarts with a certificate for another of its address's names, and dials.
func TestPostedReceiveOutlastsNoChangeOfName(t *testing.T) {
	n := newSimNet(t)
	us, bank := n.openAs("us"), n.open(rxd.Config{TLS: authority.Config("bank")})
	toBank := us.insertNamed(bank, "bank")
	toWeb := us.insertNamed(bank, "web")
	bank.crash()
	us.post(rxd.Op{Kind: rxd.OpRecv, Peer: toBank, Buf: make([]byte, 2)})
	n.Run(3 * time.Second) // Our Hellos are now far apart.
	web := n.openOn(bank.host, rxd.Config{TLS: authority.Config("web")})
	web.send(us, []byte("hi"))
	if entry := us.next(); !strings.Contains(fmt.Sprint(entry.Err), "another name") {
		t.Errorf("a receive from the bank gave %q, %v", entry.Buf, entry.Err)
	}
	if got := us.receives([]byte("hi")); got.Peer != toWeb {
		t.Errorf("the message came from handle %d, not %d", got.Peer, toWeb)
	}
}

func TestHandleForSeveralNamesIsRefused(t *testing.T) {
	n := newSimNet(t)
	server, vector := n.open(rxd.Config{TLS: authority.Config("web")}), av.New()
	early := (*addrtab.Table)(vector).InsertNamed(server.LocalAddr(), "bank")
	if (*addrtab.Table)(vector).InsertNamed(server.LocalAddr(), "web") != early {
		t.Fatal("an address has two handles in a vector that checks no names")
	}
	client := n.open(rxd.Config{AV: vector, TLS: authority.Config("client")})
	if _, err := client.Post(rxd.Op{Kind: rxd.OpSend, Peer: av.Addr(early)}); !strings.Contains(fmt.Sprint(err), "resolve it again") {
		t.Errorf("a send gave %v", err)
	}
	client.post(rxd.Op{Kind: rxd.OpSend, Peer: client.insertNamed(server, "web")})
	client.succeeds(1)
}

// Two members use an inserted address in turn. The server looks only afterwards.
func TestMessageKeepsItsSender(t *testing.T) {
	for _, postFirst := range []bool{false, true} {
		n := newSimNet(t)
		server, host := n.openAs("server"), n.NewHost()
		names := []string{"guest", "admin"}
		post := func() { server.post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 5)}) }
		for _, name := range names {
			member := n.openOn(host, rxd.Config{TLS: authority.Config(name, host.Addr().String())})
			server.handle(member)
			if postFirst {
				post()
			}
			member.send(server, []byte(name))
			member.succeeds(1)
			member.Close()
			n.Run(time.Second)
		}
		for _, name := range names {
			if !postFirst {
				post()
			}
			entry := server.next()
			if got := commonName(server.Endpoint, entry.Session); got != name || string(entry.Buf) != name {
				t.Errorf("the session of %q says that %q sent it", entry.Buf, got)
			}
			if got := commonName(server.Endpoint, entry.Peer); !postFirst && got != name {
				t.Errorf("the peer of %q says that %q sent it", entry.Buf, got)
			}
		}
	}
}
