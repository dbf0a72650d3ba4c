/*
 * A libfabric "udp;ofi_rxd" endpoint that a test drives by lines on standard
 * input. It answers each with one line, "ok ..." or "... error in ...", and keeps
 * libfabric progressing in between.
 *
 * usage: peer ADDRESS PORT
 *
 *   peer ADDRESS PORT                      where operations go
 *   send SIZE SEED TAG DATA                a TAG or DATA of 0 means none
 *   recv SIZE TAG                          ok LENGTH HASH TAG DATA
 *   write KEY OFFSET SIZE SEED DATA SPANS  the spans lie GAP bytes apart
 *   read KEY OFFSET SIZE SPANS             ok HASH
 *   readwrite KEY SIZE TAIL                read SIZE bytes and at once clear the last TAIL; ok HASH
 *   event                                  ok DATA of the next remote write
 *   offers CLASS TYPE OP                   ok 1, or ok 0
 *   atomic CLASS TYPE OP COUNT KEY OFFSET OPERANDS COMPARE    ok RESULT
 *
 * CLASS is 0 for plain atomics, 1 for fetch and 2 for compare. Operands and
 * results are in hex. These work on the peer's own region, whose key is KEY:
 *
 *   fill OFFSET SIZE SEED     hash OFFSET SIZE
 *   poke OFFSET HEX           peek OFFSET SIZE
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

enum { KEY = 0x1234, ROOM = 4 << 20, GAP = 64, MAX_ATOMIC = 1256, MAX_EVENTS = 64 };

static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
static uint8_t region[ROOM], out[ROOM], in[ROOM];

static int pending;
static struct fi_cq_tagged_entry last;
static uint64_t events[MAX_EVENTS];
static unsigned events_in, events_out;

static void die(const char *what, const char *why)
{
	printf(" error in %s: %s\n", what, why);
	exit(1);
}

#define MUST(call) do { \
	int rc = (call); \
	if (rc) \
		die(#call, fi_strerror(abs(rc))); \
} while (0)

/* progress runs libfabric once, then naps so as to leave the cores to others.
 * It reports whether a command is waiting, if asked to watch for one. */
static int progress(int watch)
{
	struct fi_cq_tagged_entry entry;
	ssize_t n = fi_cq_read(cq, &entry, 1);
	if (n == 1 && (entry.flags & FI_REMOTE_WRITE)) {
		events[events_in++ % MAX_EVENTS] = entry.data;
	} else if (n == 1) {
		last = entry;
		pending--;
	} else if (n != -FI_EAGAIN) {
		struct fi_cq_err_entry failure = {0};
		fi_cq_readerr(cq, &failure, 0);
		die("completion", fi_strerror(abs(failure.err)));
	}
	struct pollfd input = {.fd = 0, .events = POLLIN};
	struct timespec nap = {.tv_nsec = n == 1 ? 0 : 20000};
	return ppoll(&input, watch, &nap, NULL) > 0;
}

#define POST(call) do { \
	ssize_t rc; \
	while ((rc = (call)) == -FI_EAGAIN) \
		progress(0); \
	if (rc) \
		die(#call, fi_strerror(-rc)); \
	pending++; \
} while (0)

static void finish(void)
{
	while (pending)
		progress(0);
}

static char *word(void)
{
	char *s = strtok(NULL, " \n");
	if (!s)
		die("command", "too few arguments");
	return s;
}

static uint64_t number(void) { return strtoull(word(), NULL, 0); }

static void unhex(uint8_t *b)
{
	for (const char *s = word(); sscanf(s, "%2hhx", b++) == 1; s += 2)
		;
}

static void print_hex(const uint8_t *b, size_t n)
{
	putchar(' ');
	for (size_t i = 0; i < n; i++)
		printf("%02x", b[i]);
}

static void fill(uint8_t *b, size_t n, uint64_t seed)
{
	for (size_t i = 0; i < n; i++)
		b[i] = (i + seed) % 251;
}

/* print_hash prints FNV-1a. */
static void print_hash(const uint8_t *b, size_t n)
{
	uint64_t h = 0xcbf29ce484222325;
	for (size_t i = 0; i < n; i++)
		h = (h ^ b[i]) * 0x100000001b3;
	printf(" %" PRIu64, h);
}

static void do_peer(void)
{
	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM}, *found;
	const char *host = word(), *port = word();
	if (getaddrinfo(host, port, &hints, &found) || fi_av_insert(av, found->ai_addr, 1, &peer, 0, NULL) != 1)
		die("peer", "bad address");
	freeaddrinfo(found);
}

static void do_send(void)
{
	uint64_t size = number(), seed = number(), tag = number(), data = number();
	fill(out, size, seed);
	if (tag && data)
		POST(fi_tsenddata(ep, out, size, NULL, data, peer, tag, NULL));
	else if (tag)
		POST(fi_tsend(ep, out, size, NULL, peer, tag, NULL));
	else if (data)
		POST(fi_senddata(ep, out, size, NULL, data, peer, NULL));
	else
		POST(fi_send(ep, out, size, NULL, peer, NULL));
	finish();
}

static void do_recv(void)
{
	uint64_t size = number(), tag = number();
	if (tag)
		POST(fi_trecv(ep, in, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
	else
		POST(fi_recv(ep, in, size, NULL, FI_ADDR_UNSPEC, NULL));
	finish();
	printf(" %zu", last.len);
	print_hash(in, last.len);
	printf(" %" PRIu64 " %" PRIu64, tag ? last.tag : 0, last.flags & FI_REMOTE_CQ_DATA ? last.data : 0);
}

/* post_rma starts a write from out or a read into in, over equal spans. */
static void post_rma(int write, uint64_t key, uint64_t offset, uint64_t size, uint64_t data, size_t spans)
{
	struct iovec local = {write ? out : in, size};
	struct fi_rma_iov remote[4];
	for (size_t i = 0; i < spans; i++)
		remote[i] = (struct fi_rma_iov){offset + i * (size / spans + GAP), size / spans, key};
	struct fi_msg_rma msg = {
		.msg_iov = &local, .iov_count = 1, .addr = peer,
		.rma_iov = remote, .rma_iov_count = spans, .data = data,
	};
	if (write)
		POST(fi_writemsg(ep, &msg, FI_COMPLETION | (data ? FI_REMOTE_CQ_DATA : 0)));
	else
		POST(fi_readmsg(ep, &msg, FI_COMPLETION));
}

static void do_write(void)
{
	uint64_t key = number(), offset = number(), size = number(), seed = number(), data = number();
	fill(out, size, seed);
	post_rma(1, key, offset, size, data, number());
	finish();
}

static void do_read(void)
{
	uint64_t key = number(), offset = number(), size = number();
	post_rma(0, key, offset, size, 0, number());
	finish();
	print_hash(in, size);
}

static void do_readwrite(void)
{
	uint64_t key = number(), size = number(), tail = number();
	memset(out, 0, tail);
	post_rma(0, key, 0, size, 0, 1);
	post_rma(1, key, size - tail, tail, 0, 1);
	finish();
	print_hash(in, size);
}

static void do_event(void)
{
	while (events_out == events_in)
		progress(0);
	printf(" %" PRIu64, events[events_out++ % MAX_EVENTS]);
}

static void do_offers(void)
{
	uint64_t class = number(), type = number(), op = number();
	size_t count;
	int rc = class == 0 ? fi_atomicvalid(ep, type, op, &count)
	       : class == 1 ? fi_fetch_atomicvalid(ep, type, op, &count)
			    : fi_compare_atomicvalid(ep, type, op, &count);
	printf(" %d", rc == 0);
}

static void do_atomic(void)
{
	static const size_t sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16};
	static uint8_t compare[MAX_ATOMIC + 1];
	uint64_t class = number(), type = number(), op = number(), count = number(), key = number(), offset = number();
	unhex(out);
	unhex(compare);
	if (class == 0)
		POST(fi_atomic(ep, out, count, NULL, peer, offset, key, type, op, NULL));
	else if (class == 1)
		POST(fi_fetch_atomic(ep, out, count, NULL, in, NULL, peer, offset, key, type, op, NULL));
	else
		POST(fi_compare_atomic(ep, out, count, NULL, compare, NULL, in, NULL, peer, offset, key, type, op, NULL));
	finish();
	if (class)
		print_hex(in, count * sizes[type]);
}

static void do_fill(void)
{
	uint64_t offset = number(), size = number();
	fill(region + offset, size, number());
}

static void do_hash(void)
{
	uint64_t offset = number();
	print_hash(region + offset, number());
}

static void do_poke(void) { unhex(region + number()); }

static void do_peek(void)
{
	uint64_t offset = number();
	print_hex(region + offset, number());
}

static const struct { const char *name; void (*run)(void); } commands[] = {
	{"peer", do_peer}, {"send", do_send}, {"recv", do_recv}, {"write", do_write}, {"read", do_read},
	{"readwrite", do_readwrite}, {"event", do_event}, {"offers", do_offers}, {"atomic", do_atomic},
	{"fill", do_fill}, {"hash", do_hash}, {"poke", do_poke}, {"peek", do_peek}, {NULL, NULL},
};

static void open_endpoint(const char *host, const char *port)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_mr *mr;
	struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
	struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED};

	hints->fabric_attr->prov_name = strdup("udp;ofi_rxd");
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
	hints->addr_format = strchr(host, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
	MUST(fi_getinfo(FI_VERSION(1, 17), host, port, FI_SOURCE, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_av_open(domain, &av_attr, &av, NULL));
	MUST(fi_cq_open(domain, &cq_attr, &cq, NULL));
	MUST(fi_endpoint(domain, info, &ep, NULL));
	MUST(fi_ep_bind(ep, &av->fid, 0));
	MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_enable(ep));
	MUST(fi_mr_reg(domain, region, ROOM, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
}

int main(int argc, char **argv)
{
	static char line[8192];

	if (argc != 3)
		die("usage", "peer ADDRESS PORT");
	open_endpoint(argv[1], argv[2]);
	printf("ok %u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
	/* The test sends one command at a time, so none hides in stdin's buffer. */
	for (;;) {
		fflush(stdout);
		while (!progress(1))
			;
		if (!fgets(line, sizeof line, stdin))
			return 0;
		const char *name = strtok(line, " \n");
		int i = 0;
		while (commands[i].name && strcmp(commands[i].name, name ? name : ""))
			i++;
		if (!commands[i].name)
			die("command", "unknown");
		printf("ok");
		commands[i].run();
		putchar('\n');
	}
}
