package rpc

// This file bounds what one session can have set aside for bytes that it has only
// announced, or for replies that it does not take. All of it runs under the engine's lock.

// maxBuffered bounds Session.buffered. A single message may be larger.
const maxBuffered = 16 << 20

// reserve reports whether the message that is next in the call's stream may have its buffer.
// If not, the call takes its turn, and its stream changes when that has come.
func (s *served) reserve() bool {
	if s.size > maxCopied && s.reserved == 0 {
		s.session.uploads.Add(&s.inUploads, s)
		s.session.admitUploads()
	}
	return !s.inUploads.Listed()
}

func (s *Session) admitUploads() {
	for next := s.uploads.First(); next != nil && (s.buffered == 0 || uint64(s.buffered)+next.size <= maxBuffered); next = s.uploads.First() {
		s.uploads.Remove(&next.inUploads)
		next.charge(int(next.size))
		next.stream.Notify()
	}
}

func (s *served) charge(size int) {
	s.reserved = size
	s.session.buffered += size
}

// unreserve gives up what the call has or waits for, and lets the next ones have it.
func (s *served) unreserve() {
	if s.inUploads.Listed() {
		s.session.uploads.Remove(&s.inUploads)
	}
	s.session.buffered -= s.reserved
	s.reserved = 0
	s.session.admitUploads()
}
