// Package diag has the tests behind rxdping: a Server, a Client that measures
// against it, and the protocol between them. It prints nothing.
//
// The client describes a [Test] in a tagged message, both ends play their part
// of it, and a second exchange ends it and brings back the server's counts. A
// client without reliability sends bare datagrams to the same port instead.
// In a [Mesh], a client asks servers to be each other's clients.
//
// The results have the keys of rxdping --json, which scripts rely on.
package diag

import (
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// DefaultPort is where a server listens unless told otherwise.
const DefaultPort = 7471

// Version returns this program's version, as the Go tool recorded it.
var Version = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
})

// The limits of a Test.
const (
	MaxSize    = 1 << 30
	MaxWindow  = 1 << 14
	AtomicSize = 8
)

// An Op is the operation that a test repeats.
type Op string

// The operations. Atomic is a fetch-add on a uint64.
const (
	Send   Op = "send"
	Tagged Op = "tagged"
	Write  Op = "write"
	Read   Op = "read"
	Atomic Op = "atomic"
)

// Ops lists the operations.
var Ops = []Op{Send, Tagged, Write, Read, Atomic}

func (op Op) isMessage() bool { return op == Send || op == Tagged }

// A Mode says who issues a test's operations.
type Mode string

// The modes.
const (
	RoundTrip Mode = "round_trip" // the client, and the server echoes messages
	Forward   Mode = "forward"    // the client, as fast as it can
	Reverse   Mode = "reverse"    // the server
	Bidir     Mode = "bidir"      // both
)

// A Test is what a client asks of a server.
type Test struct {
	Mode   Mode `json:"mode"`
	Op     Op   `json:"op"`
	Size   int  `json:"size"`
	Window int  `json:"window"` // the most operations in flight, each way
	Verify bool `json:"verify"`

	// These hold each end of a stream back. Zero means no limit.
	BitRate int64  `json:"bit_rate,omitempty"` // bits of payload a second
	Count   uint64 `json:"count,omitempty"`    // operations in all
	// Duration ends the server's stream on time even if the client's end is held up behind it.
	Duration time.Duration `json:"duration_ns,omitempty"`
}

// DataFrom says who sends a stream's data: "client", "server" or "both". A read's
// data comes from the end that did not issue it.
func (t Test) DataFrom() string {
	switch {
	case t.Mode == Bidir:
		return "both"
	case (t.Mode == Reverse) != (t.Op == Read):
		return "server"
	}
	return "client"
}

func (t Test) operationsPerSecond() float64 { return float64(t.BitRate) / (8 * float64(t.Size)) }

// TimeFor returns how long n operations take at the BitRate, or zero without one.
func (t Test) TimeFor(n uint64) time.Duration {
	if t.BitRate == 0 {
		return 0
	}
	return time.Duration(min(float64(n)/t.operationsPerSecond()*float64(time.Second), float64(Forever)))
}

// allowed returns how many operations an end may have issued so long after the start.
func (t Test) allowed(elapsed time.Duration) uint64 {
	n := uint64(math.MaxUint64)
	if t.BitRate > 0 {
		n = uint64(min(max(elapsed.Seconds(), 0)*t.operationsPerSecond(), math.MaxInt64))
	}
	if t.Count > 0 {
		n = min(n, t.Count)
	}
	return n
}

func (t Test) check() error {
	switch {
	case !slices.Contains([]Mode{RoundTrip, Forward, Reverse, Bidir}, t.Mode):
		return fmt.Errorf("unknown mode %.20q", t.Mode)
	case !slices.Contains(Ops, t.Op):
		return fmt.Errorf("unknown operation %.20q", t.Op)
	case t.Size < 0 || t.Size > MaxSize:
		return fmt.Errorf("a size of %d is outside 0 to %d", t.Size, MaxSize)
	case t.Op == Atomic && t.Size != AtomicSize:
		return fmt.Errorf("an atomic has %d bytes, not %d", AtomicSize, t.Size)
	case t.Window < 1 || t.Window > MaxWindow:
		return fmt.Errorf("a window of %d is outside 1 to %d", t.Window, MaxWindow)
	case t.BitRate < 0 || t.BitRate > 0 && t.Size == 0:
		return fmt.Errorf("operations of %d bytes cannot make %d bits a second", t.Size, t.BitRate)
	}
	return nil
}

// A PeerError is a failure that lies with the other end or the network: no
// answer, a refusal, or data that did not verify.
type PeerError struct{ Err error }

func (e PeerError) Error() string { return e.Err.Error() }
func (e PeerError) Unwrap() error { return e.Err }

// PeerErrorf formats a PeerError.
func PeerErrorf(format string, args ...any) error { return PeerError{fmt.Errorf(format, args...)} }

// blame marks an operation's error as the peer's, if it is.
func blame(err error) error {
	for _, remote := range []error{rxd.ErrUnreachable, rxd.ErrPeerRestarted, rxd.ErrAccess, rxd.ErrTruncated} {
		if errors.Is(err, remote) {
			return PeerError{err}
		}
	}
	return err
}

func verified(corrupt uint64) error {
	if corrupt > 0 {
		return PeerErrorf("the data did not verify: %d arrived with the wrong bytes or length", corrupt)
	}
	return nil
}

// ErrorText returns an error as one printable line, or "" for none.
func ErrorText(err error) string {
	if err == nil {
		return ""
	}
	return Printable(strings.ReplaceAll(err.Error(), "\n", "; "))
}

var unquote = strings.NewReplacer(`\\`, `\`, `\"`, `"`)

// Printable escapes what a terminal could take for a command.
func Printable(s string) string {
	quoted := strconv.Quote(s)
	return unquote.Replace(quoted[1 : len(quoted)-1])
}
