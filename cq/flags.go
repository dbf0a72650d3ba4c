package cq

import (
	"fmt"
	"strings"
)

// Flags modify an operation and describe an entry.
type Flags uint32

// These flags say, on an entry, what kind of operation ended.
const (
	Send   Flags = 1 << iota // a message or datagram was sent
	Recv                     // a message or datagram arrived
	Read                     // a remote read; with Atomic, one that fetched
	Write                    // a remote write; with Atomic, one that fetched nothing
	Atomic                   // an atomic operation
	Remote                   // a peer's operation made this entry, and no receive was used
)

// These flags are set on operations. Package rxd says what each does.
const (
	Tagged Flags = 1 << (8 + iota)
	HasData
	More // on a post: more follows; on an entry: the buffer is still in use
	Inject
	Silent
	DeliveryComplete
	Alloc
	MultiRecv
	Peek
	Claim
	Discard
	Unordered
)

var flagNames = [...]string{
	"Send", "Recv", "Read", "Write", "Atomic", "Remote",
	8: "Tagged", "HasData", "More", "Inject", "Silent", "DeliveryComplete",
	"Alloc", "MultiRecv", "Peek", "Claim", "Discard", "Unordered",
}

// String returns the names of the flags, joined by "|".
func (f Flags) String() string {
	var names []string
	for i, name := range flagNames {
		if bit := Flags(1) << i; f&bit != 0 && name != "" {
			names = append(names, name)
			f &^= bit
		}
	}
	if f != 0 || names == nil {
		names = append(names, fmt.Sprintf("%#x", uint32(f)))
	}
	return strings.Join(names, "|")
}
