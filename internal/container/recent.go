package container

// A Recent is a map that forgets the entries that have not been used lately. It has two
// generations: when the young one's cost reaches Limit, the old one is dropped
// and the young one takes its place. A new key costs 1. Set Limit before use.
type Recent[K comparable, V any] struct {
	Limit      int
	cost       int
	young, old map[K]V
}

// Get returns the value of k, and keeps it from being forgotten.
func (m *Recent[K, V]) Get(k K) (V, bool) {
	v, ok := m.young[k]
	if !ok {
		v, ok = m.old[k]
		if ok {
			m.Put(k, v)
		}
	}
	return v, ok
}

// Put sets the value of k.
func (m *Recent[K, V]) Put(k K, v V) {
	if m.cost >= m.Limit {
		clear(m.old)
		m.young, m.old, m.cost = m.old, m.young, 0
	}
	if m.young == nil {
		m.young = make(map[K]V)
	}
	before := len(m.young)
	m.young[k] = v
	m.cost += len(m.young) - before
}

// Charge adds to the cost, for a value that has grown.
func (m *Recent[K, V]) Charge(n int) { m.cost += n }
