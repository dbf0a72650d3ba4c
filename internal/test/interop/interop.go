// Package interop tests rxd and udpx against real libfabric, through a C peer of
// our own in testdata. It has only tests.
//
// They run in network namespaces, and need Debian's libfabric-bin and
// libfabric-dev and a C compiler. LD_LIBRARY_PATH selects another libfabric.
package interop
