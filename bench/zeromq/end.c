// One end of a pair of ZeroMQ DEALER sockets with default settings. It holds
// the dialogue of ../pair.go and makes the traffic of ../loop.go.
//
// Usage: end sender|receiver ADDRESS latency|rate SIZE WARMUP_NS DURATION_NS
// With no arguments it prints the library's version.

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

#define LAST (UINT64_C(1) << 63)

struct end {
	void *socket;
	char *buf;
	size_t size;
	bool latency;
};

static void die(const char *what, const char *why)
{
	fprintf(stderr, "zeromq: %s: %s\n", what, why);
	exit(1);
}

static int check(const char *what, int result)
{
	if (result < 0)
		die(what, zmq_strerror(zmq_errno()));
	return result;
}

static int64_t now(void)
{
	struct timespec ts;
	clock_gettime(CLOCK_MONOTONIC, &ts);
	return ts.tv_sec * INT64_C(1000000000) + ts.tv_nsec;
}

static void put(struct end *e, uint64_t header, size_t size)
{
	memcpy(e->buf, &header, sizeof header);
	check("send", zmq_send(e->socket, e->buf, size, 0));
}

static uint64_t get(struct end *e, size_t size)
{
	uint64_t header;
	if ((size_t)check("receive", zmq_recv(e->socket, e->buf, size, 0)) != size)
		die("receive", "wrong size");
	memcpy(&header, e->buf, sizeof header);
	return header;
}

static void step(struct end *e, uint64_t header)
{
	put(e, header, e->size);
	if (e->latency && get(e, e->size) != ~header)
		die("receive", "wrong answer");
}

static uint64_t drive(struct end *e, int64_t duration)
{
	// Reading the clock for each small message would lower the rate.
	size_t stride = e->latency ? 1 : 1 + 16384 / e->size;
	uint64_t seq = 0;
	for (int64_t stop = now() + duration; now() < stop;)
		for (size_t i = 0; i < stride; i++)
			step(e, seq++);
	step(e, seq++ | LAST);
	if (e->latency)
		return 2 * seq;
	if (get(e, sizeof seq) != seq)
		die("receive", "the receiver's count differs");
	return seq;
}

static uint64_t serve(struct end *e)
{
	uint64_t seq = 0, header;
	do {
		header = get(e, e->size);
		if ((header & ~LAST) != seq++)
			die("receive", "out of sequence");
		if (e->latency)
			put(e, ~header, e->size);
	} while (!(header & LAST));
	if (e->latency)
		return 2 * seq;
	put(e, seq, sizeof seq);
	return seq;
}

static void read_word(char word[static 256])
{
	if (scanf("%255s", word) != 1)
		die("standard input", "closed early");
}

int main(int argc, char **argv)
{
	if (argc != 7) {
		int major, minor, patch;
		zmq_version(&major, &minor, &patch);
		printf("%d.%d.%d\n", major, minor, patch);
		return 0;
	}
	bool sender = strcmp(argv[1], "sender") == 0;
	struct end e = {
		.socket = zmq_socket(zmq_ctx_new(), ZMQ_DEALER),
		.latency = strcmp(argv[3], "latency") == 0,
		.size = strtoul(argv[4], NULL, 10),
	};
	e.buf = malloc(e.size);
	if (!e.socket || !e.buf)
		die("start", zmq_strerror(zmq_errno()));
	memset(e.buf, 1, e.size);
	setvbuf(stdout, NULL, _IOLBF, 0);

	char word[256] = "-";
	size_t len = sizeof word;
	if (!sender) {
		check("bind", zmq_bind(e.socket, argv[2]));
		check("bind", zmq_getsockopt(e.socket, ZMQ_LAST_ENDPOINT, word, &len));
	}
	puts(word);
	read_word(word);

	if (sender) {
		check("connect", zmq_connect(e.socket, word));
		drive(&e, atoll(argv[5]));
		puts("warm");
		read_word(word);
		int64_t start = now();
		uint64_t messages = drive(&e, atoll(argv[6]));
		printf("%" PRIu64 " %" PRId64 " %" PRId64 " 0\n", messages, start, now());
	} else {
		serve(&e);
		puts("warm");
		printf("%" PRIu64 " 0 0 0\n", serve(&e));
	}
	while (getchar() != EOF)
		;
	return 0;
}
