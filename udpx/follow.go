package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A follower keeps a link on the interface of a name. The kernel binds by index,
// so a socket goes deaf without a word when its interface is deleted and made
// again, as a VPN's or a container's is. A follower hears of that on a goroutine
// of its own, and opens a successor, to which the link changes over.
//
// To bind the old socket again would need CAP_NET_RAW, and would take a context
// out of the group that the kernel steers among.
type follower struct {
	stop    func()
	family  *family
	next    atomic.Pointer[successor]
	waker   atomic.Pointer[Waker] // of the last Arm, until it is woken
	vacated atomic.Bool

	former socket                  // the last one, until Recv has emptied it
	groups map[netip.Addr]struct{} // joined on the interface
}

// A successor is a socket on the new interface, or why there is none.
type successor struct {
	socket socket
	err    error
}

// A family is the contexts of one port. They must be opened in order, so the first
// to hear of a new interface opens the successors of all.
type family struct {
	key familyKey

	mu      sync.Mutex
	index   uint32      // of the interface that has been dealt with
	members []*portLink // by context; nil unless it is open
}

type familyKey struct {
	network hostnet.ID
	iface   string
	addr    netip.AddrPort
}

// latestFamilies lets a context find the family that context 0 began.
var latestFamilies sync.Map // from familyKey to *family

// reopen is a variable so that a test can make it fail.
var reopen = socketConfig.open

func (l *portLink) follow() {
	key := familyKey{hostnet.CurrentID(), l.cfg.Interface, l.Info().LocalAddr}
	f := &l.follower
	f.groups = make(map[netip.Addr]struct{})
	f.family = &family{key: key, members: make([]*portLink, max(l.cfg.Contexts, 1))}
	if l.cfg.Context == 0 {
		latestFamilies.Store(key, f.family)
	} else if found, ok := latestFamilies.Load(key); ok && len(found.(*family).members) == l.cfg.Contexts {
		f.family = found.(*family)
	}
	f.family.set(l.cfg.Context, l)
	f.stop = hostnet.FollowInterface(key.iface, func(index uint32) { f.family.renew(l, index) })
}

func (fam *family) set(context int, l *portLink) {
	fam.mu.Lock()
	defer fam.mu.Unlock()
	fam.members[context] = l
}

// renew gives each member a successor, unless that has been done. A context that
// is not open gets one like l's for a moment, so that the others keep their numbers.
func (fam *family) renew(l *portLink, index uint32) {
	fam.mu.Lock()
	defer fam.mu.Unlock()
	if fam.index == index {
		return
	}
	fam.index = index
	fresh := make([]socket, len(fam.members))
	err := l.cfg.host.Do(func() (err error) {
		switch {
		case fam.members[0] == nil:
			return errors.New("context 0 is not open in this process")
		case l.follower.vacated.Load():
			return errors.New("the link has vacated its port")
		}
		for i := 0; i < len(fresh) && err == nil; i++ {
			cfg := cmp.Or(fam.members[i], l).cfg
			cfg.freeBind, cfg.Addr, cfg.Context = true, fam.key.addr, i
			fresh[i], err = reopen(cfg)
		}
		return err
	})
	for i, member := range fam.members {
		next := &successor{fresh[i], err}
		if member == nil || err != nil {
			next.discard()
			next.socket = nil
		}
		if member != nil && !errors.Is(err, syscall.ENODEV) { // Otherwise the interface has gone again.
			member.follower.next.Swap(next).discard()
			member.follower.waker.Swap(nil).Wake()
		}
	}
}

func (s *successor) discard() {
	if s != nil && s.socket != nil {
		_ = s.socket.Close()
	}
}

// changeOver makes the successor the link's own socket, if there is one and
// nothing waits for a Flush.
func (l *portLink) changeOver() {
	f := &l.follower
	next := f.next.Load()
	if next == nil || next.err != nil || l.unsent || !f.next.CompareAndSwap(next, nil) {
		return
	}
	if f.former == nil {
		f.former = l.socket
	} else {
		_ = l.retire(l.socket) // It has not been read, so it has lent nothing.
	}
	l.socket = next.socket
	l.watchICMP(l.report)
	for group := range f.groups {
		if err := l.cfg.host.Do(func() error { return l.setMembership(group, l.cfg.Interface, true) }); err != nil {
			f.next.CompareAndSwap(nil, &successor{err: fmt.Errorf("join %v again: %w", group, err)})
		}
	}
}

// recvFormer reads what the last socket still has, and then moves the spare ports.
func (l *portLink) recvFormer(pkts []Packet) (int, error) {
	l.changeOver()
	f := &l.follower
	if next := f.next.Load(); next != nil && next.err != nil {
		return 0, fmt.Errorf("interface %q was made anew, and the link cannot follow it: %w", l.cfg.Interface, next.err)
	}
	if f.former == nil {
		return 0, nil
	}
	if n, _ := f.former.Recv(pkts); n > 0 {
		return n, nil
	}
	_ = l.retire(f.former)
	f.former = nil
	for _, s := range slices.Clone(l.spares) {
		l.ClosePort(s.number)
		_, _ = l.openSpare(s.number) // Otherwise it falls silent, and its user leaves it.
	}
	return 0, nil
}

// isChanging reports whether Recv has a change to deal with.
func (f *follower) isChanging() bool { return f.next.Load() != nil || f.former != nil }

func (l *portLink) unfollow() {
	f := &l.follower
	f.stop()
	f.family.set(l.cfg.Context, nil)
	latestFamilies.CompareAndDelete(f.family.key, f.family)
	f.next.Swap(nil).discard()
	if f.former != nil {
		_ = l.retire(f.former)
		f.former = nil
	}
}
