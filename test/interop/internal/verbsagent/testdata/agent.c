/*
 * The agent for the kernel's siw, on librdmacm and libibverbs. It answers the
 * requests that ../doc.go lists. Usage: agent TEST-IP TEST-PORT MEMORY-SIZE
 */
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/rdma_cma.h>

enum { QUEUE_LEN = 128, RESOLVE_MS = 20000, MAX_ARGS = 8 };

static FILE *requests, *answers;
static char *args[MAX_ARGS]; /* of the current request; the first is its verb */

static struct rdma_event_channel *events;
static struct rdma_cm_id *listener, *conn;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;

/* Ends the agent, since the test cannot go on. */
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

__attribute__((format(printf, 1, 2))) static void answer(const char *format, ...)
{
	va_list list;

	va_start(list, format);
	vfprintf(answers, format, list);
	va_end(list);
	fputc('\n', answers);
}

static uint64_t number(int i) { return strtoull(args[i], NULL, 10); }

/* Private data travels as "x" and hexadecimal digits. */
struct private_data {
	uint8_t len, bytes[UINT8_MAX];
};

static struct private_data private_arg(int i)
{
	struct private_data data = {0};

	while (data.len < UINT8_MAX && sscanf(args[i] + 1 + 2 * data.len, "%2hhx", &data.bytes[data.len]) == 1)
		data.len++;
	return data;
}

static void answer_private(const char *outcome, const struct rdma_cm_event *event)
{
	const uint8_t *bytes = event->param.conn.private_data;

	fprintf(answers, "%s x", outcome);
	for (int i = 0; i < event->param.conn.private_data_len; i++)
		fprintf(answers, "%02x", bytes[i]);
	fputc('\n', answers);
}

static struct addrinfo *address(const char *ip, const char *port)
{
	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *found;

	MUST(getaddrinfo(ip, port, &hints, &found) == 0);
	return found;
}

/* The event is valid until the next call. */
static struct rdma_cm_event *next_event(void)
{
	static struct rdma_cm_event *event;

	if (event)
		rdma_ack_cm_event(event);
	MUST(rdma_get_cm_event(events, &event) == 0);
	return event;
}

static struct rdma_cm_event *expect_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event();

	if (event->event != type) {
		fprintf(stderr, "got %s with status %d, want %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
		exit(1);
	}
	return event;
}

/* Makes the queue pair, and reads IRD, ORD and private data from the first three arguments. */
static struct rdma_conn_param prepare(void)
{
	static struct private_data data;
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = {.max_send_wr = QUEUE_LEN, .max_recv_wr = QUEUE_LEN, .max_send_sge = 1, .max_recv_sge = 1},
	};

	MUST(rdma_create_qp(conn, pd, &attr) == 0);
	data = private_arg(3);
	return (struct rdma_conn_param){
		.responder_resources = number(1), .initiator_depth = number(2),
		.private_data = data.bytes, .private_data_len = data.len,
	};
}

static void do_listen(void)
{
	struct addrinfo *local = address(args[1], args[2]);

	MUST(rdma_create_id(events, &listener, NULL, RDMA_PS_TCP) == 0);
	MUST(rdma_bind_addr(listener, local->ai_addr) == 0);
	MUST(rdma_listen(listener, 1) == 0);
	freeaddrinfo(local);
	answer("ok");
}

static void do_next(void)
{
	struct rdma_cm_event *event = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);

	conn = event->id;
	answer_private("ok", event);
}

static void do_accept(void)
{
	struct rdma_conn_param param = prepare();

	MUST(rdma_accept(conn, &param) == 0);
	expect_event(RDMA_CM_EVENT_ESTABLISHED);
	answer("ok");
}

static void do_reject(void)
{
	struct private_data data = private_arg(1);

	MUST(rdma_reject(conn, data.bytes, data.len) == 0);
	answer("ok");
}

static void do_dial(void)
{
	struct addrinfo *remote = address(args[4], args[5]);

	MUST(rdma_create_id(events, &conn, NULL, RDMA_PS_TCP) == 0);
	MUST(rdma_resolve_addr(conn, NULL, remote->ai_addr, RESOLVE_MS) == 0);
	freeaddrinfo(remote);
	expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(rdma_resolve_route(conn, RESOLVE_MS) == 0);
	expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);

	struct rdma_conn_param param = prepare();

	if (rdma_connect(conn, &param)) { /* siw makes the TCP connection within the call */
		MUST(errno == ECONNREFUSED);
		answer("ok refused x");
		return;
	}
	struct rdma_cm_event *event = next_event();

	if (event->event == RDMA_CM_EVENT_ESTABLISHED)
		answer_private("ok accepted", event);
	else if (event->event == RDMA_CM_EVENT_REJECTED)
		answer_private("ok rejected", event);
	else
		answer("error %s with status %d", rdma_event_str(event->event), event->status);
}

static void do_query(void)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	MUST(ibv_query_qp(conn->qp, &attr, IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MAX_QP_RD_ATOMIC, &init) == 0);
	/* siw reports each limit under the other's name. */
	answer("ok %d %d %d", attr.qp_state, attr.max_rd_atomic, attr.max_dest_rd_atomic);
}

static void do_disconnect(void)
{
	MUST(rdma_disconnect(conn) == 0);
	answer("ok");
}

static void do_end(void)
{
	expect_event(RDMA_CM_EVENT_DISCONNECTED);
	answer("ok false \"\"");
}

static struct ibv_sge span_args(void)
{
	return (struct ibv_sge){.addr = (uintptr_t)mr->addr + number(1), .length = number(2), .lkey = mr->lkey};
}

static void do_receive(void)
{
	struct ibv_sge sge = span_args();
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

	MUST((errno = ibv_post_recv(conn->qp, &wr, &bad)) == 0);
	answer("ok");
}

static void do_post(void)
{
	static const struct { const char *name; enum ibv_wr_opcode opcode; } ops[] = {
		{"\"Send\"", IBV_WR_SEND}, {"\"Write\"", IBV_WR_RDMA_WRITE}, {"\"Read\"", IBV_WR_RDMA_READ},
	};
	struct ibv_sge sge = span_args();
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .wr.rdma = {.remote_addr = number(3), .rkey = number(4)}}, *bad;
	size_t op = 0;

	while (strcmp(args[6], ops[op].name))
		MUST(++op < sizeof(ops) / sizeof(*ops));
	wr.opcode = ops[op].opcode;
	for (uint64_t i = 0; i < number(5); i++) {
		MUST((errno = ibv_post_send(conn->qp, &wr, &bad)) == 0);
		sge.addr += sge.length;
		wr.wr.rdma.remote_addr += sge.length;
	}
	answer("ok");
}

static void do_poll(void)
{
	struct ibv_wc wc;
	int n;

	while ((n = ibv_poll_cq(cq, 1, &wc)) == 0)
		usleep(1000);
	MUST(n == 1);
	answer("ok %d %" PRIu32 " \"%s\"", wc.status, wc.byte_len, ibv_wc_status_str(wc.status));
}

static void do_store(void)
{
	MUST(fread(mr->addr, mr->length, 1, requests) == 1);
	answer("ok");
}

static void do_load(void)
{
	answer("ok");
	MUST(fwrite(mr->addr, mr->length, 1, answers) == 1);
}

static void do_region(void) { answer("ok %" PRIuPTR " %" PRIu32, (uintptr_t)mr->addr, mr->rkey); }

static const struct { const char *verb; void (*serve)(void); } verbs[] = {
	{"region", do_region}, {"store", do_store}, {"load", do_load},
	{"listen", do_listen}, {"next", do_next}, {"accept", do_accept}, {"reject", do_reject}, {"dial", do_dial},
	{"query", do_query}, {"disconnect", do_disconnect}, {"end", do_end},
	{"receive", do_receive}, {"post", do_post}, {"poll", do_poll},
};

static void open_device(size_t memory_size)
{
	struct ibv_context **devices;
	void *memory;

	MUST(events = rdma_create_event_channel());
	MUST(devices = rdma_get_devices(NULL));
	while (*devices && strcmp(ibv_get_device_name((*devices)->device), "siw0"))
		devices++;
	MUST(*devices);
	MUST(pd = ibv_alloc_pd(*devices));
	MUST(cq = ibv_create_cq(*devices, 2 * QUEUE_LEN, NULL, NULL, 0));
	MUST(memory = calloc(1, memory_size));
	MUST(mr = ibv_reg_mr(pd, memory, memory_size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ));
}

static void call_test(const char *ip, const char *port)
{
	struct addrinfo *test = address(ip, port);
	int fd = socket(test->ai_family, SOCK_STREAM, 0);

	MUST(connect(fd, test->ai_addr, test->ai_addrlen) == 0);
	MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
	MUST((requests = fdopen(fd, "r")) && (answers = fdopen(dup(fd), "w")));
	freeaddrinfo(test);
}

int main(int argc, char **argv)
{
	char line[1024];

	MUST(argc == 4);
	call_test(argv[1], argv[2]);
	open_device(strtoul(argv[3], NULL, 10));
	while (fgets(line, sizeof(line), requests)) {
		size_t v = 0;

		for (int i = 0; i < MAX_ARGS; i++)
			args[i] = strtok(i ? NULL : line, " \n");
		while (strcmp(args[0], verbs[v].verb))
			MUST(++v < sizeof(verbs) / sizeof(*verbs));
		verbs[v].serve();
		MUST(fflush(answers) == 0);
	}
	return 0;
}
