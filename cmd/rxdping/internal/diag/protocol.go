package diag

import (
	"encoding/json"
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// protocolVersion must be the same at both ends. Control messages are JSON, so a
// field that the other end may ignore needs no new version.
const protocolVersion = 4

// These bound the control messages.
const maxRequest, maxReply = 4 << 10, 64 << 10

// The tags. A test is start, started, any amount of data, end, ended. The
// server sends ended early if it gives the test up. A mesh is start, started, ended.
const (
	tagStart uint64 = 'r'<<56 | 'x'<<48 | 'd'<<40 | 'p'<<32 + iota
	tagStarted
	tagEnd
	tagEnded
	tagData
	// tagUnused is never sent. A receive for it ends when its peer goes away.
	tagUnused
)

// control returns the send or the receive of a control message.
func control(kind rxd.Kind, tag uint64, peer av.Addr, buf []byte) rxd.Op {
	return rxd.Op{Kind: kind, Flags: rxd.Tagged, Tag: tag, Peer: peer, Buf: buf}
}

// A request is a start or an end.
type request struct {
	Version int          `json:"version"`
	Test    Test         `json:"test,omitzero"`
	Key     uint64       `json:"key,omitempty"`  // start: the client's region
	Sent    uint64       `json:"sent,omitempty"` // end: operations that the client issued
	Mesh    *meshRequest `json:"mesh,omitempty"` // start: in place of a Test
}

func encodeRequest(r request) []byte {
	r.Version = protocolVersion
	return encode(r)
}

// A reply is a started or an ended.
type reply struct {
	Error    string     `json:"error,omitempty"` // what the server did, and why
	Key      uint64     `json:"key,omitempty"`   // started: the server's region
	Tally    Tally      `json:"tally,omitzero"`
	Counters Counters   `json:"counters,omitzero"`
	Version  string     `json:"program_version,omitempty"` // started
	RTT      rttSamples `json:"rtt,omitzero"`              // ended: while the server issued operations
	Links    []MeshLink `json:"links,omitempty"`           // ended: for each peer of a mesh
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
	case r.Version != protocolVersion && (err == nil || r.Version != 0):
		return r, fmt.Errorf("the server speaks version %d of rxdping's tests, and the client %d: upgrade the older one", protocolVersion, r.Version)
	case err != nil:
		return r, fmt.Errorf("malformed request: %.100s", Printable(err.Error()))
	case tag == tagStart && r.Mesh == nil:
		return r, r.Test.check()
	}
	return r, nil
}

// parseReply returns a reply whose text is safe to print, or the error in it.
func parseReply(b []byte) (*reply, error) {
	var r reply
	err := json.Unmarshal(b, &r)
	switch text := fmt.Sprint(r); {
	case err != nil:
		return nil, PeerErrorf("malformed reply from the server: %.100s", Printable(err.Error()))
	case r.Error != "":
		return nil, PeerErrorf("the server %s", Printable(r.Error))
	case Printable(text) != text:
		return nil, PeerErrorf("malformed reply from the server: it has characters that cannot be printed")
	}
	return &r, nil
}
