// The RDMA control messages of linux/rds.h, between a client that lends memory and a server.
// It also covers what Python cannot: the fortified calls, and pthread_cancel.
//
// Usage: afrds_rdma server OWN | client OWN SERVER

#include <arpa/inet.h>
#include <errno.h>
#include <linux/rds.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: not %s (%m)\n", __LINE__, #condition), exit(1)))
#define ADDRESS(p) ((uint64_t)(uintptr_t)(p))

enum { PORT = 4000, SIZE = 1 << 20, HALF = SIZE / 2 };

static int fd;
static struct sockaddr_in peer;
static unsigned char memory[SIZE];
static uint64_t counter = 40;
static volatile size_t text_room = 16; // not a constant, so that the fortified calls are used

static void fill(int seed)
{
	for (int i = 0; i < SIZE; i++)
		memory[i] = i % 251 + seed;
}

static int holds(int seed)
{
	for (int i = 0; i < SIZE; i++)
		if (memory[i] != (unsigned char)(i % 251 + seed))
			return 0;
	return 1;
}

union control {
	char bytes[CMSG_SPACE(sizeof(struct rds_atomic_args))];
	struct cmsghdr header;
};

// send_with returns 0 or an errno.
static int send_with(const char *text, int type, const void *args, size_t size)
{
	union control control = {.header = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_RDS, .cmsg_type = type}};
	struct iovec part = {(void *)text, strlen(text)};
	struct msghdr message = {&peer, sizeof peer, &part, 1, &control, CMSG_SPACE(size), 0};

	memcpy(control.bytes + CMSG_LEN(0), args, size);
	return sendmsg(fd, &message, 0) == (ssize_t)part.iov_len ? 0 : errno;
}

// receive_with takes a message that has this text and one control message.
static void receive_with(const char *text, int type, void *data, size_t size)
{
	char got[16] = "";
	union control control;
	struct sockaddr_in source;
	struct iovec part = {got, sizeof got - 1};
	struct msghdr message = {&source, sizeof source, &part, 1, &control, CMSG_SPACE(size), 0};

	CHECK(recvmsg(fd, &message, 0) >= 0 && strcmp(got, text) == 0 && message.msg_flags == 0);
	CHECK(message.msg_controllen == CMSG_SPACE(size) && control.header.cmsg_level == SOL_RDS && control.header.cmsg_type == type);
	memcpy(data, control.bytes + CMSG_LEN(0), size);
	if (message.msg_namelen)
		peer = source;
}

static rds_rdma_cookie_t receive_cookie(const char *text)
{
	rds_rdma_cookie_t cookie;

	receive_with(text, RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie);
	return cookie;
}

static void expect_status(uint64_t token, int status)
{
	struct rds_rdma_notify notify;
	struct pollfd readable[] = {{fd, POLLIN, 0}};

	if (token % 2) // it must wake a poll as well as a receive
		CHECK(poll(readable, text_room / 16, 30000) == 1);
	receive_with("", RDS_CMSG_RDMA_STATUS, &notify, sizeof notify);
	CHECK(notify.user_token == token && notify.status == status);
}

static void say(const char *text)
{
	CHECK(sendto(fd, text, strlen(text), 0, (struct sockaddr *)&peer, sizeof peer) >= 0);
}

static void hear(const char *text)
{
	static int turn;
	char got[16] = "";

	switch (turn++ % 3) {
	case 0:
		CHECK(recv(fd, got, text_room, 0) > 0);
		break;
	case 1:
		CHECK(read(fd, got, text_room) > 0);
		break;
	default:
		CHECK(recvfrom(fd, got, text_room, 0, NULL, NULL) > 0);
	}
	CHECK(strcmp(got, text) == 0);
}

static int transfer(const char *text, rds_rdma_cookie_t cookie, uint64_t offset, uint64_t size, uint64_t flags, uint64_t token)
{
	struct rds_iovec local[] = {{ADDRESS(memory), 1000}, {ADDRESS(memory + 1000), SIZE - 1000}};
	struct rds_rdma_args args = {cookie, {offset, size}, ADDRESS(local), 2, flags, token};

	return send_with(text, RDS_CMSG_RDMA_ARGS, &args, sizeof args);
}

static uint64_t atomic(int type, rds_rdma_cookie_t cookie, struct rds_atomic_args args)
{
	uint64_t old = 0;

	args.cookie = cookie, args.local_addr = ADDRESS(&old) + 1;
	CHECK(send_with("", type, &args, sizeof args) == EFAULT);
	args.local_addr--, args.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, args.user_token = type;
	CHECK(send_with("", type, &args, sizeof args) == 0);
	expect_status(type, RDS_RDMA_SUCCESS);
	return old;
}

static void serve(void)
{
	int on = 1;

	puts("ready");
	fflush(stdout);
	rds_rdma_cookie_t cookie = receive_cookie("read");
	CHECK(transfer("", cookie, 0, HALF, 0, 0) == EINVAL);
	CHECK(transfer("", cookie, 0, SIZE + 1, 0, 0) == EMSGSIZE);
	CHECK(transfer("", cookie, 0, SIZE, RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, 1) == 0);
	expect_status(1, RDS_RDMA_SUCCESS);
	CHECK(holds(1));
	CHECK(setsockopt(fd, SOL_RDS, RDS_RECVERR, &on, sizeof on) == 0);
	CHECK(transfer("beyond", cookie, 1, SIZE, RDS_RDMA_READWRITE, 2) == 0);
	expect_status(2, RDS_RDMA_REMOTE_ERROR);
	say("was read");

	cookie = receive_cookie("write once");
	fill(2);
	CHECK(transfer("written", cookie, 0, SIZE, RDS_RDMA_READWRITE, 0) == 0);
	CHECK(transfer("again", cookie, 0, SIZE, RDS_RDMA_READWRITE, 3) == 0);
	expect_status(3, RDS_RDMA_REMOTE_ERROR);
	say("next");

	CHECK(recv(fd, &cookie, sizeof cookie, 0) == sizeof cookie);
	CHECK(atomic(RDS_CMSG_ATOMIC_FADD, cookie, (struct rds_atomic_args){.fadd = {2}}) == 40);
	CHECK(atomic(RDS_CMSG_ATOMIC_CSWP, cookie, (struct rds_atomic_args){.cswp = {42, 0x1ff}}) == 42);
	CHECK(atomic(RDS_CMSG_MASKED_ATOMIC_FADD, cookie, (struct rds_atomic_args){.m_fadd = {1, 0x80}}) == 0x1ff);
	CHECK(atomic(RDS_CMSG_MASKED_ATOMIC_CSWP, cookie, (struct rds_atomic_args){.m_cswp = {0xf100, 0xabcd, 0xf00, 0xff}}) == 0x100);
	say("counted");
}

static int free_mr(rds_rdma_cookie_t cookie)
{
	struct rds_free_mr_args args = {cookie, RDS_RDMA_INVALIDATE};

	return setsockopt(fd, SOL_RDS, RDS_FREE_MR, &args, sizeof args) == 0 ? 0 : errno;
}

static void lend(void)
{
	rds_rdma_cookie_t cookie = 0;
	void *forbidden = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct rds_get_mr_args region = {{ADDRESS(forbidden), 4096}, ADDRESS(&cookie), 0};

	CHECK(setsockopt(fd, SOL_RDS, RDS_GET_MR, &region, sizeof region) == -1 && errno == EFAULT);
	fill(1);
	region.vec = (struct rds_iovec){ADDRESS(memory), SIZE};
	CHECK(setsockopt(fd, SOL_RDS, RDS_GET_MR, &region, sizeof region) == 0 && cookie);
	CHECK(send_with("read", RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie) == 0);
	hear("was read");
	CHECK(holds(1) && free_mr(cookie) == 0 && free_mr(cookie) == EINVAL && free_mr(0) == 0);

	region.flags = RDS_RDMA_USE_ONCE;
	CHECK(send_with("write once", RDS_CMSG_RDMA_MAP, &region, sizeof region) == 0);
	hear("written");
	CHECK(holds(2) && free_mr(cookie) == EINVAL);
	hear("next");

	struct rds_get_mr_for_dest_args word = {.vec = {ADDRESS(&counter), sizeof counter}, .cookie_addr = ADDRESS(&cookie)};
	memcpy(&word.dest_addr, &peer, sizeof peer);
	CHECK(setsockopt(fd, SOL_RDS, RDS_GET_MR_FOR_DEST, &word, sizeof word) == 0);
	CHECK(sendto(fd, &cookie, sizeof cookie, 0, (struct sockaddr *)&peer, sizeof peer) == sizeof cookie);
	hear("counted");
	CHECK(__atomic_load_n(&counter, __ATOMIC_SEQ_CST) == 0x1cd);
}

static void *wait_for_ever(void *unused)
{
	hear("nothing more is sent");
	return unused;
}

static void cancel_a_receive(void)
{
	pthread_t thread;
	void *outcome;

	CHECK(pthread_create(&thread, NULL, wait_for_ever, NULL) == 0);
	usleep(50000);
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &outcome) == 0 && outcome == PTHREAD_CANCELED);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3 || argc == 4);
	int is_server = strcmp(argv[1], "server") == 0;
	struct sockaddr_in own = {AF_INET, htons(is_server ? PORT : 0), {inet_addr(argv[2])}, {0}};

	peer = (struct sockaddr_in){AF_INET, htons(PORT), {inet_addr(argv[argc - 1])}, {0}};
	CHECK((fd = socket(AF_RDS, SOCK_SEQPACKET, 0)) >= 0 && bind(fd, (struct sockaddr *)&own, sizeof own) == 0);
	is_server ? serve() : lend();
	cancel_a_receive();
	return 0;
}
