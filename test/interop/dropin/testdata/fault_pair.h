/* Two queue pairs in one process, each on a context of its own, for faults.c and misuse.c. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MUST(ok) ((ok) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #ok), exit(1)))

enum { DEPTH = 32, QKEY = 0x1234 };

struct message {
	char grh[40];
	uint64_t number;
};

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah_attr address;
	struct message messages[DEPTH];
};

static inline long milliseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Leaves the queue pair in INIT. */
static inline void open_end(struct end *e, enum ibv_qp_type type, int cq_size)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	MUST(devices && devices[0] && (e->context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	MUST(e->pd = ibv_alloc_pd(e->context));
	MUST(e->cq = ibv_create_cq(e->context, cq_size, NULL, NULL, 0));
	MUST(e->mr = ibv_reg_mr(e->pd, e->messages, sizeof e->messages, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	struct ibv_qp_init_attr init = {.send_cq = e->cq, .recv_cq = e->cq, .qp_type = type, .cap = {DEPTH, DEPTH, 1, 1, 0}};
	MUST(e->qp = ibv_create_qp(e->pd, &init));
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
	MUST(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
	struct ibv_port_attr port;
	MUST(!ibv_query_port(e->context, 1, &port));
	e->address = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
}

/* The retry budget is 537 ms, and there are 3 RNR retries, 10.24 ms apart. */
static inline void connect_end(struct end *e, const struct end *peer)
{
	int to_rtr = IBV_QP_STATE, to_rts = IBV_QP_STATE | IBV_QP_SQ_PSN;
	if (e->qp->qp_type != IBV_QPT_UD)
		to_rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (e->qp->qp_type == IBV_QPT_RC) {
		to_rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		to_rts |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
	}
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .ah_attr = peer->address, .dest_qp_num = peer->qp->qp_num, .path_mtu = IBV_MTU_1024,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 3, .min_rnr_timer = 20,
	};
	MUST(!ibv_modify_qp(e->qp, &attr, to_rtr));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(e->qp, &attr, to_rts));
}

static inline void post_receives(struct end *e)
{
	for (int i = 0; i < DEPTH; i++) {
		struct message *m = &e->messages[i];
		struct ibv_sge sge = {(uintptr_t)&m->number, sizeof m->number, e->mr->lkey};
		if (e->qp->qp_type == IBV_QPT_UD)
			sge = (struct ibv_sge){(uintptr_t)m, sizeof *m, e->mr->lkey};
		struct ibv_recv_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
		MUST(!ibv_post_recv(e->qp, &wr, &bad));
	}
}

/* Posts wr with message number i, and returns what ibv_post_send does. */
static inline int post(struct end *e, struct ibv_send_wr wr, int i, uint32_t lkey)
{
	uint64_t *number = &e->messages[i % DEPTH].number;
	*number = i;
	struct ibv_sge sge = {(uintptr_t)number, sizeof *number, lkey};
	struct ibv_send_wr *bad;
	wr.sg_list = &sge, wr.num_sge = 1, wr.send_flags = IBV_SEND_SIGNALED;
	return ibv_post_send(e->qp, &wr, &bad);
}

static inline struct ibv_wc next_completion(struct end *e)
{
	struct ibv_wc wc;
	int n;
	while ((n = ibv_poll_cq(e->cq, 1, &wc)) == 0)
		nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
	MUST(n == 1);
	return wc;
}

static inline struct ibv_async_event next_event(struct end *e)
{
	struct ibv_async_event event;
	MUST(!ibv_get_async_event(e->context, &event));
	ibv_ack_async_event(&event);
	return event;
}
