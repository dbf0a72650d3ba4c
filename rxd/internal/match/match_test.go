package match

import (
	"math/rand/v2"
	"slices"
	"testing"
)

type (
	source  = Source[receive, message]
	matcher = Matcher[receive, message]

	receive struct {
		Receive[receive]
		from *source
		seq  uint64
	}
	message struct {
		Message[message]
		from *source
		seq  uint64
	}
)

func newReceive(from *source, p Pattern, seq uint64) *receive {
	r := &receive{from: from, seq: seq}
	r.Pattern = p
	return r
}

func newMessage(from *source, l Label, seq uint64) *message {
	m := &message{from: from, seq: seq}
	m.Label = l
	return m
}

func tag(t uint64) Label { return Label{Tag: t, Tagged: true} }

// takes is the rule of matching, written without the package's help.
func (r *receive) takes(m *message) bool {
	return (r.from == nil || r.from == m.from) && r.Tagged == m.Tagged && r.Tag|r.Ignore == m.Tag|r.Ignore
}

func (m *message) goesBefore(other *message) bool {
	if m.from.Lags() != other.from.Lags() {
		return other.from.Lags()
	}
	return m.seq < other.seq
}

func TestAgreesWithALinearSearch(t *testing.T) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		var x matcher
		sources := []*source{{}, {}, {}}
		// Some seeds use more masks than there can be views.
		tags, masks := uint64(2)<<random.IntN(10), uint64(1)<<random.IntN(6)
		label := func() Label {
			if random.IntN(8) == 0 {
				return Label{}
			}
			return tag(random.Uint64N(tags))
		}
		var posted, unposted []*receive
		var queued, dequeued []*message
		for seq := range uint64(3000) {
			from := sources[random.IntN(len(sources))]
			if random.IntN(50) == 0 {
				x.SetLagging(from, !from.Lags())
			}
			switch random.IntN(7) {
			case 0, 1, 2:
				m := newMessage(from, label(), seq)
				if n := len(dequeued); n > 0 && random.IntN(4) == 0 {
					m, dequeued = dequeued[n-1], dequeued[:n-1]
				}
				var want *receive
				for _, r := range posted {
					if r.takes(m) && (want == nil || r.seq < want.seq) {
						want = r
					}
				}
				if got := x.ReceiveFor(m.from, m.Label); got != want {
					t.Fatalf("seed %d, step %d: got receive %+v, want %+v", seed, seq, got, want)
				}
				x.Enqueue(&m.Message, m, m.from, m.seq)
				queued = append(queued, m)
			case 3, 4:
				r := newReceive([]*source{nil, from}[random.IntN(2)], Pattern{Label: label()}, seq)
				if r.Tagged {
					r.Ignore = random.Uint64N(masks)
				}
				if n := len(unposted); n > 0 && random.IntN(4) == 0 {
					r, unposted = unposted[n-1], unposted[:n-1]
				}
				var want *message
				for _, m := range queued {
					if r.takes(m) && (want == nil || m.goesBefore(want)) {
						want = m
					}
				}
				if got := x.MessageFor(r.from, r.Pattern); got != want {
					t.Fatalf("seed %d, step %d: got message %+v, want %+v", seed, seq, got, want)
				}
				x.Post(&r.Receive, r, r.from, r.seq)
				posted = append(posted, r)
			case 5:
				for k := random.IntN(5); k > 0 && len(posted) > 0; k-- {
					i := random.IntN(len(posted))
					x.Unpost(&posted[i].Receive)
					unposted = append(unposted, posted[i])
					posted = slices.Delete(posted, i, i+1)
				}
			default:
				for k := random.IntN(7); k > 0 && len(queued) > 0; k-- {
					i := random.IntN(len(queued))
					x.Dequeue(&queued[i].Message)
					dequeued = append(dequeued, queued[i])
					queued = slices.Delete(queued, i, i+1)
				}
			}
			if got, want := x.HasReceives(), len(posted) > 0; got != want {
				t.Fatalf("seed %d, step %d: HasReceives is %v, want %v", seed, seq, got, want)
			}
			from.Trim()
		}
	}
}

// many is large enough that quadratic work exceeds each bound a thousandfold.
const many = 100_000

func wantSteps(t *testing.T, x *matcher, most uint64) {
	t.Helper()
	if x.steps == 0 || x.steps > most {
		t.Errorf("the searches took %d steps, want 1 to %d", x.steps, most)
	}
}

func TestMaskedReceivesMatchedInReverseCostLinearWork(t *testing.T) {
	var x matcher
	var from source
	for i := range uint64(many) {
		v := newReceive(nil, Pattern{tag(i << 8), 0xff}, i)
		x.Post(&v.Receive, v, nil, i)
	}
	for i := uint64(many); i > 0; i-- {
		r := x.ReceiveFor(&from, tag((i-1)<<8|7))
		if r == nil || r.seq != i-1 {
			t.Fatalf("got %+v, want receive %d", r, i-1)
		}
		x.Unpost(&r.Receive)
	}
	wantSteps(t, &x, many)
}

func TestReceivesWithAMaskEachMatchedInOrderCostLinearWork(t *testing.T) {
	var x matcher
	var from source
	for i := range uint64(many) {
		v := newReceive(nil, Pattern{tag(0), i + 1}, i)
		x.Post(&v.Receive, v, nil, i)
	}
	for range many {
		x.Unpost(&x.ReceiveFor(&from, tag(0)).Receive)
	}
	wantSteps(t, &x, many)
}

func TestABacklogIsPassedOverOnce(t *testing.T) {
	var x matcher
	var slow, quick source
	for i := range uint64(many) {
		v := newMessage(&slow, tag(7), i)
		x.Enqueue(&v.Message, v, &slow, i)
	}
	// Masks that have gone out of use must not keep their views from the one in use.
	for ignore := range uint64(maxMaskedViews) {
		x.MessageFor(nil, Pattern{tag(1 << 40), ignore + 1})
	}
	x.steps = 0
	for i := range uint64(many) {
		m := newMessage(&quick, tag(1<<32|i), many+i)
		x.Enqueue(&m.Message, m, &quick, m.seq)
		if got := x.MessageFor(nil, Pattern{tag(1 << 32), 1<<32 - 1}); got != m {
			t.Fatalf("got %+v, want message %d", got, i)
		}
		x.Dequeue(&m.Message)
	}
	wantSteps(t, &x, (staleAfter+4)*many)
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	var x matcher
	var from source
	r := newReceive(&from, Pattern{tag(0x100), 0xff}, 1)
	passed, taken := newMessage(&from, tag(1), 1), newMessage(&from, tag(0x101), 2)
	allocs := testing.AllocsPerRun(100, func() {
		x.Post(&r.Receive, r, r.from, r.seq)
		x.Unpost(&x.ReceiveFor(&from, taken.Label).Receive)
		x.Enqueue(&passed.Message, passed, &from, passed.seq)
		x.Enqueue(&taken.Message, taken, &from, taken.seq)
		x.Dequeue(&x.MessageFor(r.from, r.Pattern).Message)
		x.Dequeue(&passed.Message)
	})
	if allocs != 0 {
		t.Errorf("got %v allocations, want 0", allocs)
	}
}
