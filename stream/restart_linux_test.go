package stream

import (
	"errors"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestATransportLeavesItsPortAndTakesItAgain(t *testing.T) {
	cfg := rxd.Config{Secret: randomBytes(1, rxd.SecretLen)}
	r := newRig(t, cfg)
	cfg.Addr = r.addr()
	for range 3 {
		c, s := r.connect(t)
		check(t, r.ln.Close())
		successor := open(t, cfg)
		rigOf(r.client, successor).connect(t)
		wantOpError(t, second(r.server.Listen()), "listen", false, syscall.EADDRINUSE)
		transfer(t, c, s, []byte("the old connection goes on"))
		out, in := rigOf(r.server, open(t, rxd.Config{Secret: cfg.Secret})).connect(t)
		transfer(t, out, in, []byte("and the old transport can dial"))
		check(t, successor.Close())
		r.ln = must(r.server.Listen())
	}
	r.client = open(t, rxd.Config{Secret: cfg.Secret})
	r.connect(t)
}

func TestAnIdleClientWritesNothingToARestartedServer(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	addr := netip.AddrPortFrom(p.B.IPv4, 9000).String()
	client := openIn(t, p.A, rxd.Config{})
	// A busy machine may take longer to answer than a write waits, or restart the server across a ping.
	eventually(t, "a write fails with nothing written", func() bool {
		old := p.B.Start(echoServer.Command(addr))
		old.ReadLine()
		c := must(client.Dial(patient(t), addr))
		transfer(t, c, c, []byte("echo"))
		time.Sleep(checkAfter)
		old.Kill()
		next := p.B.Start(echoServer.Command(addr))
		defer next.Kill()
		next.ReadLine()
		unnoticed := !locked(c.(*Conn), c.(*Conn).stream.Abandoned)
		n, err := c.Write([]byte("pay"))
		return unnoticed && n == 0 && errors.Is(err, syscall.ECONNRESET)
	})
}

func TestCloseDoesNotHoldUpATimeout(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	client, _ := newRigOn(t, p, rxd.Config{}).connect(t)
	p.Partition()
	isImpatient := func() bool {
		return locked(client, func() bool { silence, _ := client.patience(); return silence == shortPatience })
	}
	check(t, writeError(client))
	eventually(t, "the peer is overdue", func() bool { return locked(client, client.session.Unanswered) >= shortPatience })
	if isImpatient() {
		t.Error("a program that has not waited for an answer counts as having given up")
	}
	check(t, client.SetReadDeadline(time.Now()))
	wantOpError(t, readError(client), "read", true, os.ErrDeadlineExceeded)
	if !isImpatient() {
		t.Error("a program whose read has timed out must wait for Close too")
	}
	if err := client.Close(); !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("Close gave %v, want it to say that the byte is not delivered", err)
	}
}
