package native

import (
	"testing"
	"unsafe"
)

// An idle peer must take under 4 KiB, and these two are most of that. A field too many
// would move one to the allocator's next size class, which is 128 bytes larger.
func TestSessionKeepsToItsSizeClasses(t *testing.T) {
	const mallocHeader = 8
	if c, p := unsafe.Sizeof(conn{}), unsafe.Sizeof(path{}); c+mallocHeader > 1408 || p+mallocHeader > 1152 {
		t.Errorf("a conn has %d bytes, and a path %d", c, p)
	}
}
