package container

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestRingAgainstSlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var r Ring[int]
		var model []int
		values := rapid.IntRange(1, 99)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				slot := r.Push()
				if *slot != 0 {
					t.Fatalf("Push returned a slot that holds %d", *slot)
				}
				*slot = values.Draw(t, "value")
				model = append(model, *slot)
			},
			"append": func(t *rapid.T) {
				more := rapid.SliceOfN(values, 0, 9).Draw(t, "values")
				r.Append(more)
				model = append(model, more...)
			},
			"pop": func(*rapid.T) {
				if len(model) > 0 {
					r.Pop()
					model = model[1:]
				}
			},
			"take": func(t *rapid.T) {
				dst := make([]int, rapid.IntRange(0, 12).Draw(t, "room"))
				n := min(len(dst), len(model))
				if got := dst[:r.Take(dst)]; !slices.Equal(got, model[:n]) {
					t.Fatalf("Take gave %v, want %v", got, model[:n])
				}
				model = model[n:]
			},
			"grow": func(t *rapid.T) { r.Grow(values.Draw(t, "room") / 8) },
			"trim": func(*rapid.T) { r.Trim() },
			"": func(t *rapid.T) {
				got := make([]int, r.Len())
				for i := range got {
					got[i] = *r.At(i)
				}
				if !slices.Equal(got, model) {
					t.Fatalf("the ring holds %v, want %v", got, model)
				}
			},
		})
	})
}

func TestMapShrinksAndKeepsTheRest(t *testing.T) {
	var m Map[int, int]
	m.Delete(1)
	for i := range 10 * shrinkAbove {
		m.Set(i, i+1)
	}
	for i := 3; i < 10*shrinkAbove; i++ {
		m.Delete(i)
	}
	if got := slices.Sorted(m.Values()); !slices.Equal(got, []int{1, 2, 3}) || m.Len() != 3 || m.Get(2) != 3 || m.Get(3) != 0 {
		t.Errorf("values: %v", got)
	}
	if m.peak > shrinkAbove {
		t.Errorf("it still has room for %d keys", m.peak)
	}
}

func TestPoolReusesUpToItsLimit(t *testing.T) {
	var p Pool[int]
	for range poolLimit + 5 {
		p.Put(new(1))
	}
	reused := 0
	for range poolLimit + 5 {
		reused += *p.Get()
	}
	if reused != poolLimit {
		t.Errorf("%d values came back, want %d", reused, poolLimit)
	}
}

func TestBytes(t *testing.T) {
	var p Bytes
	for _, n := range []int{0, 1, 64, 65, 1 << maxClass, 1<<maxClass + 1} {
		b := p.Get(n)
		if len(b) != n {
			t.Errorf("Get(%d) has %d bytes", n, len(b))
		}
		p.Put(b)
		if allocs := testing.AllocsPerRun(10, func() { p.Put(p.Get(n)) }); (allocs > 0) != (n > 1<<maxClass) {
			t.Errorf("%d bytes: %v allocations", n, allocs)
		}
	}
	for range 2 * keptLimit >> maxClass {
		p.Put(make([]byte, 1<<maxClass))
	}
	if p.kept > keptLimit+1<<maxClass {
		t.Errorf("it keeps %d bytes", p.kept)
	}
}

func TestRingRuns(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	var src, dst Ring[int]
	pushed, taken := 0, 0
	for range 20_000 {
		switch random.IntN(3) {
		case 0:
			run := src.PushSome(1 + random.IntN(50))
			for i := range run {
				if run[i] != 0 {
					t.Fatalf("a new element is %d", run[i])
				}
				pushed++
				run[i] = pushed
			}
		case 1:
			dst.Drain(&src)
		default:
			front := dst.Front()
			front = front[:min(len(front), random.IntN(100))]
			for _, v := range front {
				taken++
				if v != taken {
					t.Fatalf("got %d, want %d", v, taken)
				}
			}
			dst.PopFront(len(front))
		}
		if src.Len()+dst.Len() != pushed-taken {
			t.Fatalf("the rings hold %d and %d of %d", src.Len(), dst.Len(), pushed-taken)
		}
	}
}
