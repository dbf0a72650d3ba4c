package rxd

import (
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
)

// A Kind says what an operation does. Zero is invalid.
type Kind uint8

// The kinds.
const (
	OpSend    Kind = 1 + iota // send Buf as one message
	OpRecv                    // receive one message into Buf
	OpWrite                   // write Buf to the peer's memory
	OpRead                    // read the peer's memory into Buf
	OpAtomic                  // apply AtomicOp to the peer's memory
	OpFetch                   // the same, and return the old values
	OpCompare                 // store the operands where a comparison holds, and return the old values
)

var kindNames = [...]string{"", "OpSend", "OpRecv", "OpWrite", "OpRead", "OpAtomic", "OpFetch", "OpCompare"}

// String returns the constant's name.
func (k Kind) String() string { return enumName(kindNames[:], "Kind", k) }

func enumName[T ~uint8](names []string, typ string, v T) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%s(%d)", typ, uint8(v))
}

// Flags modify an operation and describe an entry.
type Flags = cq.Flags

// These flags say, on an entry, what kind of operation ended.
const (
	Send   = cq.Send
	Recv   = cq.Recv
	Read   = cq.Read
	Write  = cq.Write
	Atomic = cq.Atomic
	Remote = cq.Remote
)

// These flags are set on operations.
const (
	// Tagged matches a send and a receive by Tag and Ignore, apart from
	// untagged messages.
	Tagged = cq.Tagged
	// HasData carries Data to the peer's entry. On a write it makes an entry
	// in the peer's RxCQ, and uses no receive.
	HasData = cq.HasData
	// More, on a post, says that more follows, so the flush may wait for the
	// next post or poll. On an entry it says that the buffer is still in use.
	More = cq.More
	// Inject copies the buffer now, up to Info.MaxInject bytes. The operation
	// still completes.
	Inject = cq.Inject
	// Silent makes an entry only on failure. It needs Inject or a Counter, or
	// you could not tell when the buffer is free.
	Silent = cq.Silent
	// DeliveryComplete completes a send only once a receive has taken it.
	DeliveryComplete = cq.DeliveryComplete
	// Alloc receives a message of up to Config.MaxMessage bytes into a new
	// buffer, which is the entry's Buf and yours to keep.
	Alloc = cq.Alloc
	// MultiRecv packs messages into one buffer, with an entry for each. Every
	// entry but the last has More. If a message does not fit in what is left,
	// it goes to the next receive, and the last entry has no message and no
	// Recv flag.
	MultiRecv = cq.MultiRecv
	// Peek completes at once with the length, tag and data of the first
	// matching message, which stays where it is, or with ErrNoMessage.
	Peek = cq.Peek
	// Claim, with Peek, reserves the message under the operation's ID. Without
	// Peek it receives the message that was reserved under that ID.
	Claim = cq.Claim
	// Discard drops the message matched. Without Peek or Claim it waits for
	// one, and so can swallow a late reply.
	Discard = cq.Discard
	// Unordered lets a send, write, read or atomic pass other operations to its
	// peer, and be passed by them. Large ones share the path, and small ones go
	// first. A peer or wire that lacks it keeps the order.
	Unordered = cq.Unordered
)

// An Op is one operation. A field or flag that its Kind does not use must be zero.
type Op struct {
	Kind     Kind
	AtomicOp AtomicOp
	Datatype Datatype
	Flags    Flags
	Peer     av.Addr  // av.Any on a receive matches every peer
	Buf      []byte   // for atomics, the operands
	Bufs     [][]byte // gather or scatter, instead of Buf

	// A receive matches a message whose tag equals Tag in every bit that is
	// not set in Ignore.
	Tag, Ignore uint64
	Data        uint64 // for the peer's entry, with HasData

	Key, Offset uint64 // where in the peer's memory
	Spans       []Span // several places, instead of Key and Offset

	// An atomic on an array has its operands in Buf, the values to compare in
	// CompareBuf, and room for the old values in Result, all little-endian
	// and equally long. One with none of the three works on a single element
	// of up to 64 bits: Operand and Compare hold its bits, and the entry's
	// Data gets the old ones.
	Operand, Compare   uint64
	CompareBuf, Result []byte

	ID      uint64      // echoed in the entry; what Cancel takes
	Context any         // echoed in the entry
	Counter *cq.Counter // counts the operation when it ends; may be nil
}

// A Span is a range of a peer's region. The spans of an operation are filled
// or read in order, and their lengths add up to its length.
type Span struct {
	Key, Offset uint64
	Len         int
}
