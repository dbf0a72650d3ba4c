package pcap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
)

// A File is a capture to be read. Its name, if it has one, goes before its errors.
type File struct {
	Name string
	io.Reader
}

// A source is a file that is being read.
type source struct {
	format
	name   string
	frame  frame // the next to be delivered
	index  int   // among the files given, from 1
	frames int   // delivered so far
	// clock tells apart files that overlap in time, which may come from different hosts.
	// Files that follow one another share a number. It is set with the first frame.
	clock int
}

// blame names the file in an error that does not name one already.
func (s *source) blame(err error) error {
	if s.name == "" || errors.As(err, new(*fs.PathError)) {
		return err
	}
	return fmt.Errorf("%s: %w", s.name, err)
}

// A merger delivers the frames of several files in order of time. A damaged
// file ends alone, and the others are read on.
type merger struct {
	queue    []*source // in order of their next frames, once started
	started  bool
	clocks   []bool // which are taken by a file that has begun and not ended
	cutShort []error
	failures []error
}

func newMerger(files []File, stats *Stats) (*merger, error) {
	m := new(merger)
	for i, f := range files {
		s := &source{name: f.Name, index: i + 1}
		var err error
		s.format, err = open(f.Reader, stats)
		switch {
		case err == nil:
			m.queue = append(m.queue, s)
		case len(files) > 1 && (errors.Is(err, errEmpty) || errors.Is(err, ErrCutShort)):
			// tcpdump leaves such a file when it is killed just after starting a new one.
			m.cutShort = append(m.cutShort, s.blame(err))
		default:
			return nil, s.blame(err)
		}
	}
	return m, nil
}

// next returns the source that holds the earliest frame, or nil after the last.
// It reads no further than that frame, so a live capture is never held back.
func (m *merger) next() *source {
	switch {
	case !m.started:
		m.started = true
		m.queue = slices.DeleteFunc(m.queue, func(s *source) bool { return !m.advance(s) })
		slices.SortStableFunc(m.queue, func(a, b *source) int { return a.frame.time.Compare(b.frame.time) })
	case m.advance(m.queue[0]):
		for q := m.queue; len(q) > 1 && q[1].frame.time.Before(q[0].frame.time); q = q[1:] {
			q[0], q[1] = q[1], q[0]
		}
	default:
		m.clocks[m.queue[0].clock] = false
		m.queue = slices.Delete(m.queue, 0, 1)
	}
	if len(m.queue) == 0 {
		return nil
	}
	s := m.queue[0]
	if s.frames == 0 {
		s.clock = m.takeClock()
	}
	s.frames++
	return s
}

func (m *merger) takeClock() int {
	i := slices.Index(m.clocks, false)
	if i < 0 {
		i = len(m.clocks)
		m.clocks = append(m.clocks, false)
	}
	m.clocks[i] = true
	return i
}

// advance reads the next frame of s, and reports whether there was one.
func (m *merger) advance(s *source) bool {
	err := s.next(&s.frame)
	switch {
	case err == nil:
		return true
	case errors.Is(err, io.EOF):
	case errors.Is(err, ErrCutShort):
		m.cutShort = append(m.cutShort, s.blame(err))
	case errors.Is(err, context.Canceled) && len(m.failures) > 0: // every file reports the same Ctrl-C
	default:
		m.failures = append(m.failures, s.blame(err))
	}
	return false
}

// end returns the error that follows the last frame.
func (m *merger) end() error {
	if len(m.failures) > 0 {
		return errors.Join(m.failures...)
	}
	if i := slices.IndexFunc(m.cutShort, func(err error) bool { return errors.Is(err, ErrCutShort) }); i >= 0 {
		return m.cutShort[i]
	}
	return io.EOF
}
