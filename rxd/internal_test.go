package rxd

import (
	"reflect"
	"slices"
	"testing"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
)

func openSimulated(t *testing.T, cfg Config) *Endpoint {
	t.Helper()
	cfg.Addr, cfg.Driver = ":7000", sim.New(1).NewHost()
	e, err := Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	return e
}

// withField returns op with one field set to something other than zero.
func withField(t *testing.T, op Op, name string) *Op {
	switch v := reflect.ValueOf(&op).Elem().FieldByName(name); {
	case v.CanUint():
		v.SetUint(1)
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
	default:
		t.Fatalf("teach this test to set Op.%s, a %v", name, v.Type())
	}
	return &op
}

// The checks and the express path name Op's fields one by one, for speed. This
// test fails for a new field until both have been told of it.
func TestNoFieldOfOpIsIgnored(t *testing.T) {
	e := openSimulated(t, Config{})
	// Every kind of operation uses these, so check has nothing to say of them.
	universal := []string{"Kind", "Flags", "Peer", "ID", "Context", "Counter"}
	// The express path copies these, which TestSimExpressChangesNoEntry shows.
	carried := []string{"Kind", "Flags", "Peer", "ID", "Context", "Buf", "Tag"}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Op]()) {
		name := field.Name
		if !slices.Contains(universal, name) {
			if set := withField(t, Op{}, name).fields(); set == 0 || set.first() != name {
				t.Errorf("Op.fields does not report %s, so check cannot refuse it", name)
			}
		}
		if slices.Contains(carried, name) {
			continue
		}
		for _, flags := range []Flags{0, Tagged, Tagged | Inject} {
			if e.isExpressSend(withField(t, Op{Kind: OpSend, Flags: flags}, name)) {
				t.Errorf("a send with the flags %v goes by express, which would ignore its %s", flags, name)
			}
			if isExpressReceive(withField(t, Op{Kind: OpRecv, Flags: flags}, name)) {
				t.Errorf("a receive with the flags %v goes by express, which would ignore its %s", flags, name)
			}
		}
	}
}

func TestNoFlagIsIgnoredByExpress(t *testing.T) {
	e := openSimulated(t, Config{})
	for flag := Flags(1); flag != 0; flag <<= 1 {
		// A Silent send with nothing else is not well formed.
		if got, want := e.isExpressSend(&Op{Kind: OpSend, Flags: flag}), flag&(More|Inject|Tagged|HasData|Unordered) != 0; got != want {
			t.Errorf("a send with %v goes by express: got %v, want %v", flag, got, want)
		}
		if got, want := isExpressReceive(&Op{Kind: OpRecv, Flags: flag}), flag&(More|Tagged) != 0; got != want {
			t.Errorf("a receive with %v goes by express: got %v, want %v", flag, got, want)
		}
	}
}

func TestNoFloodOfTheInboxCrowdsOutOtherCalls(t *testing.T) {
	e := openSimulated(t, Config{})
	for range 2 {
		var ran [3]int
		for range 2 * maxArrivals {
			e.callInPoll(func(clock.Instant) { ran[2]++ })
		}
		for _, kind := range []arrival{forwardedPacket, icmpError} {
			for range 2 * maxArrivals {
				e.callIfRoom(kind, func(clock.Instant) { ran[kind]++ })
			}
		}
		e.callInPoll(func(clock.Instant) { ran[2]++ })
		e.drainInbox(e.engine.Now())
		if want := [3]int{maxArrivals, maxArrivals, 2*maxArrivals + 1}; ran != want {
			t.Fatalf("packets, ICMP errors and other calls that ran: got %v, want %v", ran, want)
		}
	}
}

// Giving a receive its request is the work, and the table's serial counts that.
func TestAMessageThatMissesPromotesBoundedlyManyReceives(t *testing.T) {
	for _, many := range []uint64{defaultDepth, 100_000} {
		e := openSimulated(t, Config{RxDepth: int(many)})
		self, err := e.AV().Insert(e.LocalAddr())
		if err != nil {
			t.Fatal(err)
		}
		post := func(op Op) {
			t.Helper()
			before := e.operations.serial
			if _, err := e.Post(op); err != nil {
				t.Fatal(err)
			}
			if got := e.operations.serial - before; got > defaultDepth+1 {
				t.Fatalf("among %d receives, an %v made %d requests, want at most %d", many, op.Kind, got, defaultDepth+1)
			}
		}
		for tag := range many {
			post(Op{Kind: OpRecv, Flags: Tagged, Tag: tag, ID: tag})
		}
		if many == defaultDepth && e.operations.serial != 0 {
			t.Errorf("%d receives within the default depth left the express path", e.operations.serial)
		}
		for i := range many {
			tag := many - 1 - i
			post(Op{Kind: OpSend, Flags: Tagged | Inject | Silent, Peer: self, Tag: tag})
			var got [2]cq.Entry
			if n := e.RxCQ().Read(got[:]); n != 1 || got[0].Tag != tag || got[0].ID != tag {
				t.Fatalf("the message with tag %d made the entries %+v", tag, got[:n])
			}
		}
		if got := e.operations.serial; got > 2*many {
			t.Errorf("%d receives and their sends made %d requests, want at most one each", many, got)
		}
	}
}

func TestCancellingManyCostsLinearWork(t *testing.T) {
	const many = 50_000
	for name, ignore := range map[string]uint64{"express": 0, "with requests": 1} {
		e := openSimulated(t, Config{RxDepth: many})
		for i := range uint64(many) {
			if _, err := e.Post(Op{Kind: OpRecv, Flags: Tagged, Tag: i << 1, Ignore: ignore, ID: i}); err != nil {
				t.Fatal(err)
			}
		}
		for i := range uint64(many) {
			if n := e.Cancel(i * 7919 % many); n != 1 {
				t.Fatalf("%s: Cancel found %d operations, want 1", name, n)
			}
		}
		if got := e.operations.steps; got < many || got > 3*many {
			t.Errorf("%s: Cancel took %d steps, want %d to %d", name, got, many, 3*many)
		}
	}
}
