// A program that closes or replaces descriptors that it did not open.
#include "endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <sys/stat.h>

enum { FIRST = 3, END = 256 };

static struct endpoint *loop;

static bool is_open(int fd)
{
	return fcntl(fd, F_GETFD) >= 0;
}

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	CHECK(rdma_get_cm_event(channel, &event) == 0 && event->event == type);
	struct rdma_cm_id *id = event->id;
	CHECK(rdma_ack_cm_event(event) == 0);
	return id;
}

static struct sockaddr *local(int port)
{
	static struct sockaddr_in address;

	address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
	return (struct sockaddr *)&address;
}

static void connect_by_manager(void)
{
	struct rdma_event_channel *passive = rdma_create_event_channel(), *active = rdma_create_event_channel();
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}, same = attr;
	struct rdma_cm_id *listener, *client;

	CHECK(rdma_create_id(passive, &listener, NULL, RDMA_PS_TCP) == 0 && rdma_create_id(active, &client, NULL, RDMA_PS_TCP) == 0);
	CHECK(rdma_bind_addr(listener, local(7471)) == 0 && rdma_listen(listener, 1) == 0);
	CHECK(rdma_resolve_addr(client, NULL, local(7471), 5000) == 0);
	CHECK(rdma_resolve_route(expect(active, RDMA_CM_EVENT_ADDR_RESOLVED), 5000) == 0);
	CHECK(rdma_create_qp(expect(active, RDMA_CM_EVENT_ROUTE_RESOLVED), NULL, &attr) == 0 && rdma_connect(client, NULL) == 0);
	struct rdma_cm_id *server = expect(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(rdma_create_qp(server, NULL, &same) == 0 && rdma_accept(server, NULL) == 0);
	expect(active, RDMA_CM_EVENT_ESTABLISHED);
	expect(passive, RDMA_CM_EVENT_ESTABLISHED);
}

static void pass_datagram(int fd)
{
	char byte;

	CHECK(sendto(fd, "x", 1, 0, local(4000), sizeof(struct sockaddr_in)) == 1 && recv(fd, &byte, 1, 0) == 1);
}

// It returns the program's only descriptor, an RDS socket.
static int use_everything(void)
{
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);

	CHECK(bind(fd, local(4000), sizeof(struct sockaddr_in)) == 0);
	pass_datagram(fd);
	echo(loop = open_loop(), 10);
	connect_by_manager();
	return fd;
}

static void none_is_unmarked(void)
{
	closefrom(FIRST);
	int own = use_everything();

	for (int fd = FIRST; fd < END; fd++) {
		// One that has just been opened gets its mark in a moment.
		for (int tries = 0; fcntl(fd, F_GETSIG) == 0; tries++) {
			CHECK(tries < 500);
			usleep(10000);
		}
	}
	pass_datagram(own);
}

static void survive(void (*close_all)(void))
{
	use_everything();
	int rds, high = fcntl(STDERR_FILENO, F_DUPFD, END - 1), victim = -1;
	struct stat status;

	close_all();
	CHECK(!is_open(high) && is_open(STDERR_FILENO) && is_open(loop->channel->fd));
	for (int i = 0; i < 40; i++)
		CHECK((victim = open("victim", O_RDWR | O_CREAT | O_APPEND, 0600)) >= 0);
	CHECK((rds = socket(AF_RDS, SOCK_SEQPACKET, 0)) >= 0 && bind(rds, local(4000), sizeof(struct sockaddr_in)) == 0);
	pass_datagram(rds);
	CHECK(ibv_req_notify_cq(loop->cq, 0) == 0);
	echo(loop, 10);
	echo(open_loop(), 10);
	CHECK(fstat(victim, &status) == 0 && status.st_size == 0);
}

static void by_closefrom(void) { closefrom(FIRST); }
static void by_range(void) { CHECK(close_range(FIRST, ~0U, 0) == 0); }

static void by_loop(void)
{
	for (int fd = END; fd >= FIRST; fd--)
		close(fd);
}

static void survives_closefrom(void) { survive(by_closefrom); }
static void survives_close_range(void) { survive(by_range); }
static void survives_close_loop(void) { survive(by_loop); }

static void only_a_child_replaces(void)
{
	use_everything();
	int fd = loop->channel->fd;
	CHECK(dup2(STDERR_FILENO, fd) == -1 && errno == EBADF && dup3(STDERR_FILENO, fd, 0) == -1);
	pid_t child = vfork();
	if (child == 0)
		_exit(dup2(STDERR_FILENO, loop->context->async_fd) < 0 || close(loop->channel->fd) != 0 || is_open(loop->channel->fd));
	await_success(child);
	if ((child = fork()) == 0)
		_exit(close(loop->channel->fd) != 0 || is_open(loop->channel->fd));
	await_success(child);
	echo(loop, 10);
}

SCENARIOS(SCENARIO(none_is_unmarked), SCENARIO(survives_closefrom), SCENARIO(survives_close_range), SCENARIO(survives_close_loop),
	  SCENARIO(only_a_child_replaces))
