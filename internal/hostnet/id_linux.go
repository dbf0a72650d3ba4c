package hostnet

import "golang.org/x/sys/unix"

// CurrentID identifies the calling thread's namespace.
func CurrentID() ID {
	var st unix.Stat_t
	_ = unix.Stat(threadNamespace, &st) // Without /proc the process is taken to have one namespace.
	return ID(st.Ino)
}
