package decode

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file describes the frames of streams, which carry connections and calls.

// dropCutFrame forgets a frame of a stream whose fields the snap length may have cut.
func dropCutFrame(f *wire.Frames) {
	if last := len(f.Segments) - 1; last >= 0 && f.Segments[last].Len == 0 {
		f.Segments = f.Segments[:last]
	} else if last < 0 || len(f.Segments[last].Data) == f.Segments[last].Len {
		f.Statuses = f.Statuses[:max(len(f.Statuses)-1, 0)]
	}
}

// CallIn returns the open frame or the status of a call, if a segment starts the caller's
// bytes or has all of the server's. Other segments cannot be told from a connection's.
func CallIn(s *wire.Segment) (*callwire.Open, *callwire.Status) {
	for rest := s.Data; s.Offset == 0; {
		kind, size, start, _ := callwire.ParseHead(rest)
		if start == 0 || size > uint64(len(rest)-start) {
			break
		}
		payload := rest[start:][:size]
		rest = rest[start+len(payload):]
		if s.ID.OpenedBySender() {
			if open := new(callwire.Open); kind == callwire.KindOpen && open.Parse(payload) == nil {
				return open, nil
			}
			break
		}
		if status := new(callwire.Status); kind == callwire.KindStatus && s.Fin && len(rest) == 0 && status.Parse(payload) == nil {
			return nil, status
		}
	}
	return nil, nil
}

// DescribeStatus returns how a call ended, in printable ASCII.
func DescribeStatus(s *callwire.Status) string {
	text := s.Outcome.String()
	if s.Code != 0 {
		text += fmt.Sprintf(" with code %d", s.Code)
	}
	if s.Text != "" {
		text += fmt.Sprintf(" %+.100q", s.Text)
	}
	return text
}

// streamName has ">" for a stream that the frame's sender has opened, and "<" for one of its peer's.
func streamName(id wire.StreamID) string {
	return fmt.Sprintf("stream %d%c", id.Number(), "><"[id&1])
}

func appendSegment(b []byte, s *wire.Segment) []byte {
	if s.Resend {
		b = append(b, "RESEND "...)
	}
	b = fmt.Appendf(b, "%s @%d+%d", streamName(s.ID), s.Offset, s.Len)
	if s.Fin {
		b = append(b, " fin"...)
	}
	switch open, status := CallIn(s); {
	case open != nil && open.Timeout > 0:
		return fmt.Appendf(b, ": call %+q timeout=%v", open.Method, open.Timeout.Round(time.Microsecond))
	case open != nil:
		return fmt.Appendf(b, ": call %+q", open.Method)
	case status != nil:
		return append(append(b, ": "...), DescribeStatus(status)...)
	}
	return appendPayload(b, s.Data, uint64(s.Len))
}

func appendStatus(b []byte, s *wire.StreamStatus) []byte {
	b = append(b, streamName(s.ID)...)
	if s.Closed {
		b = fmt.Appendf(b, " closed (%v) size=%d received=%d", s.Code, s.Size, s.Limit)
	} else {
		b = fmt.Appendf(b, " limit=%d", s.Limit)
	}
	if s.Label != 0 {
		b = fmt.Appendf(b, " label=%d", s.Label)
	}
	if s.Blocked {
		b = append(b, " blocked"...)
	}
	return b
}

func segmentObject(s *wire.Segment) object {
	o := object{"stream": s.ID.Number(), "from_opener": s.ID.OpenedBySender(), "offset": s.Offset, "len": s.Len, "fin": s.Fin, "resend": s.Resend}
	switch open, status := CallIn(s); {
	case open != nil:
		o["method"], o["timeout_us"] = string(open.Method), open.Timeout.Microseconds()
	case status != nil:
		o["outcome"], o["code"], o["text"] = status.Outcome.String(), status.Code, status.Text
	}
	return o
}

func statusObject(s *wire.StreamStatus) object {
	o := object{"stream": s.ID.Number(), "from_opener": s.ID.OpenedBySender(), "limit": s.Limit, "blocked": s.Blocked, "label": s.Label}
	if s.Closed {
		o["closed"], o["size"] = s.Code.String(), s.Size
	}
	return o
}
