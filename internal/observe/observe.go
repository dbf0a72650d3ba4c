// Package observe carries what endpoints know of their sessions, connections and calls
// to packages metrics and inspect, without any exported name.
//
// Each engine has its own [Counts], under the lock that it holds anyway. Only a reader adds them up.
package observe

import (
	"maps"
	"math/bits"
	"net/netip"
	"reflect"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"
)

// Package rxd sets these.
var (
	// CountProcess returns the sums over every endpoint that the process has opened.
	CountProcess func() Counts
	// CountEndpoint returns those of an *rxd.Endpoint.
	CountEndpoint func(endpoint any) Counts
	// List returns the sessions of the process.
	List func() []Session
)

// Add adds each number in some statistics to the same one in a sum, which shares no memory with them.
func Add[T any](sum *T, more T) { AddTimes(sum, 1, more) }

// AddTimes is like Add, k times over. Unsigned arithmetic wraps, so a k of -1 subtracts.
func AddTimes[T any](sum *T, k int, more T) {
	add(reflect.ValueOf(sum).Elem(), k, reflect.ValueOf(more))
}

func add(sum reflect.Value, k int, more reflect.Value) {
	switch sum.Kind() {
	case reflect.Int, reflect.Int64:
		sum.SetInt(sum.Int() + int64(k)*more.Int())
	case reflect.Uint64:
		sum.SetUint(sum.Uint() + uint64(k)*more.Uint())
	case reflect.Float64:
		sum.SetFloat(sum.Float() + float64(k)*more.Float())
	case reflect.Struct:
		for i := range sum.NumField() {
			add(sum.Field(i), k, more.Field(i))
		}
	case reflect.Array, reflect.Slice:
		for i := range more.Len() {
			if i == sum.Len() {
				sum.Set(reflect.Append(sum, reflect.Zero(sum.Type().Elem())))
			}
			add(sum.Index(i), k, more.Index(i))
		}
	case reflect.Map:
		for key, n := range more.Interface().(map[string]uint64) {
			if sum.IsNil() {
				sum.Set(reflect.MakeMap(sum.Type()))
			}
			sum.Interface().(map[string]uint64)[key] += uint64(k) * n
		}
	}
}

// A Side says which end began a connection or a call.
type Side uint8

// The sides.
const (
	Client Side = iota
	Server
)

// Sides has the name of each Side.
var Sides = [...]string{"client", "server"}

// An Outcome is how a call ended.
type Outcome uint8

// The outcomes. docs/operating.md explains them.
const (
	OK Outcome = iota
	Failed
	Panicked
	Expired
	Canceled
	Refused
	Lost
)

// Outcomes has the name of each Outcome.
var Outcomes = [...]string{"ok", "failed", "panicked", "expired", "canceled", "refused", "lost"}

// Counts are the figures that rxd.Stats lacks.
type Counts struct {
	RoundTrips  Histogram
	Connections [len(Sides)]uint64
	FailedDials uint64
	ReaderWait  time.Duration       // summed over connections and calls
	Calls       [len(Sides)][]Calls // by Method

	// These are how many there are now. Only a reader fills them in.
	OpenConnections, RunningCalls, WaitingForReader int
}

// Calls counts the calls of one method that have ended.
type Calls struct {
	Outcomes [len(Outcomes)]uint64
	Times    Histogram
}

// Of returns the counts of a method.
func (c *Counts) Of(side Side, m Method) *Calls {
	if more := int(m) + 1 - len(c.Calls[side]); more > 0 {
		c.Calls[side] = append(c.Calls[side], make([]Calls, more)...)
	}
	return &c.Calls[side][m]
}

// AddCall counts a call that has ended.
func (c *Counts) AddCall(side Side, m Method, outcome Outcome, took time.Duration) {
	calls := c.Of(side, m)
	calls.Outcomes[outcome]++
	calls.Times.Add(took)
}

// A Histogram counts times. Bucket i has those below FirstBound<<i, and the last has the rest.
type Histogram struct {
	Buckets [22]uint64
	Seconds float64
}

// FirstBound is the bound of a Histogram's first bucket.
const FirstBound = 16 * time.Microsecond

// Add counts d.
func (h *Histogram) Add(d time.Duration) {
	d = max(d, 0)
	h.Buckets[min(bits.Len64(uint64(d/FirstBound)), len(h.Buckets)-1)]++
	h.Seconds += float64(d) * 1e-9
}

// A Method stands for a method's name on one side, throughout the process.
type Method uint16

const (
	// OtherMethod stands for all names that have no number of their own.
	OtherMethod Method = 0
	// MaxMethods is how many names on each side get one.
	MaxMethods = 512
)

// methods has a table for each side. A change replaces the table, so that calls only read.
var methods [len(Sides)]atomic.Pointer[map[string]Method]

func init() {
	for side := range methods {
		methods[side].Store(&map[string]Method{"(other)": OtherMethod})
	}
}

// Methods returns the names that have numbers. The caller must not change the map.
func Methods(side Side) map[string]Method { return *methods[side].Load() }

// MethodOf returns the number of a name, and gives it one if there is room.
func MethodOf(side Side, name string) Method {
	for {
		known := methods[side].Load()
		if m, ok := (*known)[name]; ok || len(*known) > MaxMethods || !utf8.ValidString(name) {
			return m
		}
		table := maps.Clone(*known)
		table[strings.Clone(name)] = Method(len(table))
		methods[side].CompareAndSwap(known, &table)
	}
}

// A Session is one session at a moment. docs/operating.md explains the fields.
type Session struct {
	Local      netip.AddrPort `json:"local"`
	Remote     netip.AddrPort `json:"remote"`
	Service    string         `json:"service"`
	State      string         `json:"state"`
	RTT        float64        `json:"rtt_s"`
	Unanswered float64        `json:"unanswered_s"`
	InFlight   int            `json:"in_flight"`
	Flow
	Streams []Stream `json:"streams"`
}

// A Stream is a connection or a call at a moment.
type Stream struct {
	Kind   string         `json:"kind"`
	Side   string         `json:"side"`
	Local  netip.AddrPort `json:"local,omitzero"`
	Remote netip.AddrPort `json:"remote,omitzero"`
	Method string         `json:"method,omitempty"`
	Age    float64        `json:"age_s,omitempty"`
	State  string         `json:"state"`
	Unread uint64         `json:"unread"`
	Flow
}

// Flow is what sessions and streams both have.
type Flow struct {
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
	Window   uint64 `json:"window"`
	Resends  uint64 `json:"resends"`
	Limit    string `json:"limit"`
}

// The kinds of a Stream, the states in which no gauge counts it, and the limits that only streams have.
const (
	KindConnection = "connection"
	KindCall       = "call"

	Opening = "opening"
	Closing = "closing"

	LimitReader  = "reader"
	LimitHandler = "handler"
)

// A Describer is a stream's owner that can say what the stream is for. It is
// called under the engine's lock, with the figures already filled in.
type Describer interface{ Describe(*Stream) }
