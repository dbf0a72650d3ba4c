package rxd_test

import (
	"bytes"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// A slowLog counts its writes, and those that began during another.
type slowLog struct{ running, writes, overlaps atomic.Int32 }

func (l *slowLog) Write(p []byte) (int, error) {
	l.writes.Add(1)
	if l.running.Add(1) > 1 {
		l.overlaps.Add(1)
	}
	time.Sleep(30 * time.Millisecond)
	l.running.Add(-1)
	return len(p), nil
}

func TestContextsTakeTurnsAtTheirKeyLog(t *testing.T) {
	var log slowLog
	secret := bytes.Repeat([]byte{1}, rxd.SecretLen)
	server, err := rxd.Open(rxd.Config{Addr: "127.0.0.1:0", Secret: secret})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	contexts, err := rxd.OpenContexts(rxd.Config{Addr: "127.0.0.1:0", Secret: secret, KeyLog: &log}, 3)
	if err != nil {
		t.Fatal(err)
	}
	to, err := contexts[0].AV().Insert(server.LocalAddr())
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	for _, e := range contexts {
		defer e.Close()
		wg.Go(func() {
			if err := e.Send(t.Context(), to, nil); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if writes, overlaps := log.writes.Load(), log.overlaps.Load(); writes < 3 || overlaps > 0 {
		t.Errorf("%d of %d writes overlapped, want none of at least 3", overlaps, writes)
	}
}
