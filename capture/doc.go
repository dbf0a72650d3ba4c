// Package capture records an endpoint's packets and reads them back.
//
// # Recording
//
// A [Tap] wraps any [udpx.Driver] and writes pcapng. It sees what tcpdump
// cannot, such as AF_XDP and shared memory, and needs no privileges. Give it to
// an endpoint as its Driver, and close it after the endpoint. A slow or full
// disk costs the capture packets, which are counted, and never holds up the
// endpoint.
//
// # Reading
//
// A [Reader] finds the UDP datagrams in a pcap or pcapng file, whoever wrote
// it. [Native] and [Libfabric] are gopacket layers for rxd's two wire formats,
// and [Datagram.Decode] chooses between them. The layers show the headers of
// encrypted packets and do not open them. Their fields that name a type or a kind
// are strings, and a later version of a wire may add values.
//
// To learn why a transfer was slow, give the file to "rxdping decode
// --summary". docs/debugging.md describes that, and the Wireshark dissectors.
package capture
