//go:build linux

package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	burst     = 16 // packets to an ack
	lossEvery = 12 // bursts

	pcapHeaderLen = 24
)

// A traffic writes scripted conversations, and counts what a summary must find.
type traffic struct {
	scripts []*dt.Script
	size    uint64 // of a message
	bursts  int
	now     time.Duration

	written                    int64
	packets, messages, resends int
}

func newTraffic(kind string) (*traffic, error) {
	t, flows := &traffic{size: 1400}, 1
	switch kind {
	case "bulk":
	case "small":
		t.size = 64
	case "flows":
		flows = 8000
	default:
		return nil, fmt.Errorf("-traffic %q: want bulk, small or flows", kind)
	}
	for i := range flows {
		t.scripts = append(t.scripts, dt.NewScript(fmt.Sprintf("10.0.0.1:%d", 50000+i), "10.0.0.2:7471"))
	}
	return t, nil
}

// grow writes until the capture has size bytes.
func (t *traffic) grow(ctx context.Context, file io.Writer, size int64) error {
	w := bufio.NewWriterSize(file, 1<<20)
	for ; t.written < size && ctx.Err() == nil; t.bursts++ {
		s := t.scripts[t.bursts%len(t.scripts)]
		s.Now = t.now
		t.playBurst(s)
		b := dt.File(s.Datagrams)
		if t.written > 0 {
			b = b[pcapHeaderLen:]
		}
		if _, err := w.Write(b); err != nil {
			return err
		}
		t.written, t.packets, t.messages = t.written+int64(len(b)), t.packets+len(s.Datagrams), t.messages+burst
		t.now, s.Datagrams = s.Now, nil
	}
	return cmp.Or(ctx.Err(), w.Flush())
}

func (t *traffic) playBurst(s *dt.Script) {
	if t.bursts < len(t.scripts) {
		s.A.Open(false)
	}
	start, offset, message := s.A.Next, s.A.Lanes[wire.Requests], dt.Record(wire.Message, t.size)
	for range burst {
		s.Wait(2 * time.Microsecond)
		s.A.Send(s.A.Records(message))
	}
	s.Wait(20 * time.Microsecond)
	if t.bursts%lossEvery == 0 {
		start++
		s.B.Send(dt.Ack(start, s.A.Next))
		s.A.Send(dt.Chunk(wire.Requests, true, 0, offset, 0, dt.Encode(message)))
		t.resends++
	}
	s.B.Send(dt.Ack(start, s.A.Next))
}
