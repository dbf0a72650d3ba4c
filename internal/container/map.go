package container

import (
	"iter"
	"maps"
)

// A Map is a built-in map that gives memory back as it empties, so that a
// crowd of peers leaves no trace. The zero value is empty.
type Map[K comparable, V any] struct {
	m    map[K]V
	peak int
}

// shrinkAbove keeps maps of a working size from being rebuilt in steady state.
const shrinkAbove = 4096

// Len returns the number of keys.
func (m *Map[K, V]) Len() int { return len(m.m) }

// Get returns the value for k, or the zero value.
func (m *Map[K, V]) Get(k K) V { return m.m[k] }

// Set stores v under k.
func (m *Map[K, V]) Set(k K, v V) {
	if m.m == nil {
		m.m = make(map[K]V)
	}
	m.m[k] = v
	m.peak = max(m.peak, len(m.m))
}

// Delete removes k.
func (m *Map[K, V]) Delete(k K) {
	delete(m.m, k)
	if m.peak > shrinkAbove && len(m.m) < m.peak/8 {
		small := make(map[K]V, len(m.m))
		maps.Copy(small, m.m)
		m.m, m.peak = small, len(small)
	}
}

// Values yields every value, in no fixed order. The map must not change meanwhile.
func (m *Map[K, V]) Values() iter.Seq[V] { return maps.Values(m.m) }
