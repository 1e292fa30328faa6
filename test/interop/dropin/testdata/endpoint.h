// An RC queue pair with all that it needs, for programs that run one named scenario.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) do {                                                                   \
	if (!(condition)) {                                                                     \
		fprintf(stderr, "%s:%d: %s is false (errno: %m)\n", __FILE__, __LINE__, #condition); \
		_exit(1);                                                                       \
	}                                                                                       \
} while (0)

enum { DEPTH = 64, ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char memory[4096];
};

static inline struct endpoint *open_endpoint(void)
{
	struct endpoint *e = calloc(1, sizeof *e);
	struct ibv_device **list = ibv_get_device_list(NULL);

	CHECK(list && list[0] && (e->context = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	CHECK((e->pd = ibv_alloc_pd(e->context)) && (e->channel = ibv_create_comp_channel(e->context)));
	CHECK(e->cq = ibv_create_cq(e->context, 2 * DEPTH, e, e->channel, 0));
	CHECK(e->mr = ibv_reg_mr(e->pd, e->memory, sizeof e->memory, ALL_ACCESS));
	CHECK(e->qp = ibv_create_qp_ex(e->context, &(struct ibv_qp_init_attr_ex){
		.send_cq = e->cq, .recv_cq = e->cq, .cap = {DEPTH, DEPTH, 8, 8, 64}, .qp_type = IBV_QPT_RC, .pd = e->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND}));
	return e;
}

// The peer is on this host, and so has the same LID.
static inline void connect_to(struct endpoint *e, uint32_t qpn)
{
	struct ibv_port_attr port;

	CHECK(ibv_query_port(e->context, 1, &port) == 0);
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS, .path_mtu = IBV_MTU_1024, .dest_qp_num = qpn,
		.ah_attr = {.dlid = port.lid, .port_num = 1}, .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
		.timeout = 18, .retry_cnt = 7, .rnr_retry = 7};
	CHECK(ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	a.qp_state = IBV_QPS_RTR;
	CHECK(ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	a.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
				       IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY) == 0);
}

static inline struct endpoint *open_loop(void)
{
	struct endpoint *e = open_endpoint();

	connect_to(e, e->qp->qp_num);
	return e;
}

static inline struct ibv_sge buffer(struct endpoint *e, size_t offset, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)e->memory + offset, length, e->mr->lkey};
}

// A Send takes the first 64 bytes, and a receive the next.
static inline int post_send(struct endpoint *e)
{
	struct ibv_sge sge = buffer(e, 0, 64);
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;

	return ibv_post_send(e->qp, &wr, &bad);
}

static inline int post_recv(struct endpoint *e)
{
	struct ibv_sge sge = buffer(e, 64, 64);
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

	return ibv_post_recv(e->qp, &wr, &bad);
}

static inline struct ibv_wc next(struct endpoint *e)
{
	struct ibv_wc wc;
	int count;

	while ((count = ibv_poll_cq(e->cq, 1, &wc)) == 0)
		continue;
	CHECK(count == 1);
	return wc;
}

// echo passes checked messages through a queue pair that is connected to itself.
static inline void echo(struct endpoint *e, int count)
{
	for (int i = 0; i < count; i++) {
		memset(e->memory, i + 1, 64);
		CHECK(post_recv(e) == 0 && post_send(e) == 0);
		CHECK(next(e).status == IBV_WC_SUCCESS && next(e).status == IBV_WC_SUCCESS);
		CHECK(memcmp(e->memory, e->memory + 64, 64) == 0);
	}
}

static inline void await_success(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

struct scenario {
	const char *name;
	void (*run)(void);
};

#define SCENARIOS(...) int main(int argc, char **argv)                          \
{                                                                               \
	const struct scenario all[] = {__VA_ARGS__};                            \
	for (size_t i = 0; argc == 2 && i < sizeof all / sizeof *all; i++)      \
		if (strcmp(argv[1], all[i].name) == 0)                          \
			return all[i].run(), 0;                                 \
	return 2;                                                               \
}
#define SCENARIO(function) {#function, function}
