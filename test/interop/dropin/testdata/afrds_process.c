// What a C program may do around its RDS sockets: end in odd places, and close them in odd ways.
#include "endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>

extern void (*in_destructor)(void), (*after_weft)(void); // of afrds_library.c

enum { RECEIVER = 4000, SENDER, BURST = 50 };

static int out;
static void (*leave)(int);

static struct sockaddr_in address(int port)
{
	return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static int bound(int port)
{
	struct sockaddr_in own = address(port);
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);

	CHECK(bind(fd, (void *)&own, sizeof own) == 0);
	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 10}, sizeof(struct timeval)) == 0);
	return fd;
}

static ssize_t send_byte(int fd, char byte)
{
	struct sockaddr_in to = address(RECEIVER);

	return sendto(fd, &byte, 1, 0, (void *)&to, sizeof to);
}

static void send_burst(void)
{
	for (int i = 0; i < BURST; i++)
		CHECK(send_byte(out, 'b') == 1);
}

// expect_burst runs a child, which must send a burst as it ends.
static void expect_burst(void (*sender)(void))
{
	int in = bound(RECEIVER);
	pid_t child = fork();
	char byte;

	if (child == 0) {
		out = bound(SENDER);
		sender();
		exit(0);
	}
	for (int got = 0; got < BURST; got += byte == 'b')
		CHECK(recv(in, &byte, 1, 0) == 1);
	await_success(child);
	close(in);
}

static void send_too_late(void)
{
	CHECK(send_byte(out, 'x') == -1 && errno == ESHUTDOWN);
}

static void leave_it_to_the_library(void)
{
	alarm(20);
	in_destructor = send_burst;
	after_weft = send_too_late;
}

static void send_from_destructor(void)
{
	expect_burst(leave_it_to_the_library);
}

static void send_and_leave(int number)
{
	(void)number;
	send_burst();
	leave(0);
}

static void be_signalled_at_rest(void)
{
	signal(SIGTERM, send_and_leave);
	raise(SIGTERM);
}

static void end_in_handler(void)
{
	for (int i = 0; i < 4; i++) {
		leave = i % 2 ? exit : _exit;
		expect_burst(be_signalled_at_rest);
	}
}

static void be_signalled_while_busy(void)
{
	struct sigaction set = {.sa_handler = send_and_leave, .sa_flags = leave == exit ? SA_RESETHAND : 0}, got;
	char byte;

	CHECK(sigaction(SIGALRM, &set, NULL) == 0 && sigaction(SIGALRM, NULL, &got) == 0);
	CHECK(got.sa_handler == send_and_leave && !(got.sa_flags & SA_SIGINFO));
	CHECK(signal(SIGTERM, send_and_leave) == SIG_DFL && signal(SIGTERM, SIG_DFL) == send_and_leave);
	ualarm(5000, 0);
	for (unsigned round = 0;; round++)
		round % 64 ? recv(out, &byte, 1, MSG_DONTWAIT) : send_byte(out, 'x');
}

static void end_in_handler_that_interrupts_weft(void)
{
	for (int i = 0; i < 10; i++) {
		leave = i % 2 ? exit : _exit;
		expect_burst(be_signalled_while_busy);
	}
}

static void leave_at_once(int number)
{
	_exit(number != SIGSEGV);
}

// The fault comes while Weft copies the datagram, and so holds a lock that finishing needs.
static void end_in_fault_handler(void)
{
	struct sockaddr_in to = address(RECEIVER);
	int fd = bound(RECEIVER);
	char byte, *forbidden = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(send_byte(fd, 'x') == 1 && recv(fd, &byte, 1, 0) == 1);
	signal(SIGSEGV, leave_at_once);
	sendto(fd, forbidden, 4096, 0, (void *)&to, sizeof to);
	CHECK(!"a fault");
}

static void log_to_closed_pipe(void)
{
	int ends[2], fd = bound(RECEIVER);

	CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
	for (int i = 0; i < 2; i++) {
		signal(SIGPIPE, i ? SIG_DFL : SIG_IGN);
		struct endpoint *e = open_endpoint();
		CHECK(ibv_dealloc_pd(e->pd) == EBUSY); // which is logged
	}
	close(fd);
}

static void number_is_reused(void)
{
	int pair[2], fd = bound(RECEIVER);
	char byte;

	CHECK(fclose(fdopen(fd, "r")) == 0);
	fd = bound(RECEIVER);

	CHECK(syscall(SYS_close, fd) == 0 && open("/dev/zero", O_RDWR) == fd);
	pid_t child = fork();
	CHECK(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
	if (child == 0)
		_exit(0);
	await_success(child);

	fd = bound(RECEIVER);
	CHECK(syscall(SYS_close, fd) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && (pair[0] == fd || pair[1] == fd));
	CHECK(send(fd, "x", 1, 0) == 1 && recv(pair[pair[0] == fd], &byte, 1, 0) == 1);
}

// A receive that has had to wait stops the upkeep of readiness, which these calls must start again.
static void ppoll_and_pselect(void)
{
	int fd = bound(RECEIVER);
	struct timespec patience = {.tv_sec = 10};
	fd_set readable;
	char byte;

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = 1000}, sizeof(struct timeval)) == 0);
	for (int i = 0; i < 2; i++) {
		FD_ZERO(&readable);
		FD_SET(fd, &readable);
		CHECK(recv(fd, &byte, 1, 0) == -1 && send_byte(fd, 'x') == 1);
		CHECK((i ? ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, &patience, NULL)
			 : pselect(fd + 1, &readable, NULL, NULL, &patience, NULL)) == 1);
		CHECK(recv(fd, &byte, 1, MSG_DONTWAIT) == 1);
	}
}

static void closefrom_frees_the_port(void)
{
	enum { ABOVE_WEFTS = 500 };
	int fd = bound(RECEIVER);

	CHECK(dup2(fd, ABOVE_WEFTS) == ABOVE_WEFTS && close(fd) == 0);
	closefrom(ABOVE_WEFTS);
	CHECK(send_byte(ABOVE_WEFTS, 'x') == -1 && errno == EBADF);
	bound(RECEIVER);
}

SCENARIOS(SCENARIO(send_from_destructor), SCENARIO(end_in_handler), SCENARIO(log_to_closed_pipe), SCENARIO(number_is_reused),
	  SCENARIO(ppoll_and_pselect), SCENARIO(closefrom_frees_the_port), SCENARIO(end_in_handler_that_interrupts_weft),
	  SCENARIO(end_in_fault_handler))
