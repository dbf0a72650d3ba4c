package decode_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// upload sends size bytes over a connection whose reader starts after a pause. It returns the dialler's port.
func (l *lab) upload(size int, pause time.Duration) int {
	var client, server *stream.Transport
	var err error
	l.B.Do(func() { server, err = stream.Open(rxd.Config{Addr: l.serverAddr.String(), Spin: -1}) })
	l.check(err)
	l.Cleanup(func() { server.Close() })
	l.A.Do(func() { client, err = stream.Open(rxd.Config{Spin: -1}) })
	l.check(err)
	l.client = client.Endpoint()
	listener, err := server.Listen()
	l.check(err)
	go func() {
		if c, err := listener.Accept(); err == nil {
			time.Sleep(pause)
			_, _ = io.Copy(io.Discard, c)
			c.Close()
		}
	}()
	c, err := client.Dial(l.ctx, l.serverAddr.String())
	l.check(err)
	_, err = c.Write(make([]byte, size))
	l.check(errors.Join(err, c.Close()))
	return c.LocalAddr().(*net.TCPAddr).Port
}

func TestConnectionUnderLoss(t *testing.T) {
	const size = 2_000_000
	l := newLab(t, perPacket)
	loss := l.From(l.A).Loss(0.03)
	port := l.upload(size, 600*time.Millisecond)
	r := l.want(flow.ReaderStall, fmt.Sprintf("the connection from port %d ", port))
	d, hits := r.Directions[0], uint64(loss.Hits())
	if d.Connections != 1 || d.Bytes != size || d.Lost > hits || d.Lost < hits/2 || len(d.Methods) > 0 {
		t.Errorf("the firewall dropped %d packets, and the decoder has %+v", hits, d)
	}
	// The time includes the pause, and is within the flow's.
	if took := time.Duration(8 * size / d.Goodput); took < 300*time.Millisecond || took > time.Duration(r.Duration) {
		t.Errorf("the goodput stands for %v", took)
	}
	if !slices.ContainsFunc(r.Findings, func(f flow.Finding) bool { return f.Kind == flow.Loss }) {
		t.Error("the loss is no finding")
	}
}

func TestEncryptedCallsUnderLoss(t *testing.T) {
	l := newLab(t, perPacket)
	var client, server *rpc.Node
	var keys bytes.Buffer
	var err error
	l.B.Do(func() { server, err = rpc.Open(rxd.Config{Addr: l.serverAddr.String(), Spin: -1, Secret: secret}) })
	l.check(err)
	defer server.Close()
	l.A.Do(func() { client, err = rpc.Open(rxd.Config{Spin: -1, Secret: secret, KeyLog: &keys}) })
	l.check(err)
	l.client = client.Endpoint()
	server.Handle("Echo", func(_ context.Context, r *rpc.Request) ([]byte, error) { return r.Body, nil })
	server.Handle("Slow", func(context.Context, *rpc.Request) ([]byte, error) {
		time.Sleep(500 * time.Millisecond)
		return nil, &rpc.HandlerError{Code: 5, Message: "no such row"}
	})
	to, err := l.client.AV().Insert(l.serverAddr)
	l.check(err)
	if _, err := client.Call(l.ctx, to, "Slow", nil, nil); err == nil {
		t.Fatal("the call succeeded")
	}
	l.Loss(0.05)
	for i := range 40 {
		_, err := client.Call(l.ctx, to, "Echo", make([]byte, i*i*60), nil)
		l.check(err)
	}
	l.client.Close()
	l.keys, err = decode.ReadKeyLog(&keys)
	l.check(err)
	r := l.want(flow.SlowCall, `"Slow"`)
	var got []string
	for _, m := range r.Directions[0].Methods {
		got = append(got, fmt.Sprint(m.Name, " ", m.Calls, m.Failed, m.Canceled, m.Unfinished))
	}
	slices.Sort(got)
	if !slices.Equal(got, []string{"Echo 40 0 0 0", "Slow 1 1 0 0"}) || !strings.Contains(fmt.Sprint(r.Findings), `code 5 "no such row"`) {
		t.Errorf("the methods are %q", got)
	}
}
