package progress

// A Trigger is a call that waits for a counter to reach a threshold.
type Trigger struct {
	Threshold uint64
	// Fire runs under the counter's lock, and perhaps an endpoint's.
	Fire func()

	serial   uint64 // orders triggers with the same threshold
	position int    // its index in the heap plus one; zero: it is not waiting
}

// A triggerHeap implements heap.Interface, with the next to fire on top.
type triggerHeap []*Trigger

func (h triggerHeap) Len() int { return len(h) }

func (h triggerHeap) Less(i, j int) bool {
	if h[i].Threshold != h[j].Threshold {
		return h[i].Threshold < h[j].Threshold
	}
	return h[i].serial < h[j].serial
}

func (h triggerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].position, h[j].position = i+1, j+1
}

func (h *triggerHeap) Push(x any) {
	t := x.(*Trigger)
	*h = append(*h, t)
	t.position = len(*h)
}

func (h *triggerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	t.position = 0
	return t
}
