package diag

import (
	"encoding/json"
	"fmt"
	"time"
)

// version changes when an old end would misunderstand a new one. Control
// messages are JSON, so a field can be added without that.
const version = 1

// maxControl bounds a control message.
const maxControl = 4 << 10

// The tags. A test is start, started, any amount of data, end, ended. The
// server sends ended early if it gives the test up.
const (
	tagStart uint64 = 'r'<<56 | 'x'<<48 | 'd'<<40 | 'p'<<32 + iota
	tagStarted
	tagEnd
	tagEnded
	tagData
)

// A request is a start or an end.
type request struct {
	Version int    `json:"version"`
	Test    Test   `json:"test,omitzero"`
	Key     uint64 `json:"key,omitempty"` // start: the client's region
	// Duration, in a start, ends the server's stream on time even if the end is
	// held up behind it. Zero means no limit.
	Duration time.Duration `json:"duration_ns,omitempty"`
	Sent     uint64        `json:"sent,omitempty"` // end: operations that the client issued
}

// A reply is a started or an ended.
type reply struct {
	Error    string   `json:"error,omitempty"` // what the server did, and why
	Key      uint64   `json:"key,omitempty"`   // started: the server's region
	Tally    Tally    `json:"tally,omitzero"`
	Counters Counters `json:"counters,omitzero"`
}

func encode[T request | reply](v T) []byte {
	b, _ := json.Marshal(v) // both types always can be
	return b
}

// parseRequest reads a message that arrived with the given tag.
func parseRequest(tag uint64, b []byte) (request, error) {
	var r request
	err := json.Unmarshal(b, &r)
	switch {
	case r.Version != version && (err == nil || r.Version != 0):
		return r, fmt.Errorf("the server speaks version %d of rxdping's tests, and the client %d", version, r.Version)
	case err != nil:
		return r, fmt.Errorf("malformed request: %.100s", Printable(err.Error()))
	case tag == tagStart:
		return r, r.Test.check()
	}
	return r, nil
}

// parseReply returns a reply whose text is safe to print, or the error in it.
func parseReply(b []byte) (reply, error) {
	var r reply
	if err := json.Unmarshal(b, &r); err != nil {
		return r, peerErrorf("malformed reply from the server: %.100s", Printable(err.Error()))
	}
	if r.Error != "" {
		return r, peerErrorf("the server %s", Printable(r.Error))
	}
	r.Counters.escape()
	return r, nil
}
