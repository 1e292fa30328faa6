// Times blocking AF_RDS calls between two processes on 127.0.0.1.
//
//	afrds latency|rate SIZE                          prints its port, and receives
//	afrds latency|rate SIZE PORT WARMUP_NS RUN_NS    sends, and prints "timed MESSAGES NS MESSAGES"
//
// An empty datagram ends a pass and is answered. One of a byte ends the receiver.

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "afrds: not %s (%m)\n", #condition), exit(1)))

static int fd;
static bool echoes;
static ssize_t size;
static char *in, *out;
static struct sockaddr_in peer;

static long now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000 + t.tv_nsec;
}

static void put(ssize_t length)
{
	CHECK(sendto(fd, out, length, 0, (struct sockaddr *)&peer, sizeof peer) == length);
}

static ssize_t get(void)
{
	socklen_t length = sizeof peer;

	return recvfrom(fd, in, size, 0, (struct sockaddr *)&peer, &length);
}

static void serve(void)
{
	for (ssize_t got; (got = get()) != 1;) {
		CHECK(got == size || got == 0);
		if (echoes || got == 0)
			put(got);
	}
}

// pass returns how many messages went one way or the other.
static long pass(long duration)
{
	long sent = 0;

	for (long end = now() + duration; now() < end;) {
		for (int i = 0; i < 64; i++, sent++) {
			put(size);
			CHECK(!echoes || get() == size);
		}
	}
	put(0);
	CHECK(get() == 0);
	return echoes ? 2 * sent : sent;
}

int main(int argc, char **argv)
{
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t length = sizeof own;

	CHECK((argc == 3 || argc == 6) && (size = atol(argv[2])) > 1);
	echoes = strcmp(argv[1], "latency") == 0;
	CHECK(posix_memalign((void **)&in, 4096, size) == 0 && posix_memalign((void **)&out, 4096, size) == 0);
	memset(out, 1, size);
	CHECK((fd = socket(AF_RDS, SOCK_SEQPACKET, 0)) >= 0 && bind(fd, (struct sockaddr *)&own, sizeof own) == 0);
	if (size > 64 << 10) // net.core.wmem_max must allow it
		CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){size}, sizeof(int)) == 0);
	if (argc == 3) {
		CHECK(getsockname(fd, (struct sockaddr *)&own, &length) == 0);
		printf("%d\n", ntohs(own.sin_port));
		fflush(stdout);
		serve();
		return 0;
	}
	peer = own;
	peer.sin_port = htons(atoi(argv[3]));
	pass(atol(argv[4]));

	long start = now(), messages = pass(atol(argv[5]));
	printf("timed %ld %ld %ld\n", messages, now() - start, messages);
	put(1);
	return 0;
}
