// calls CALL SIZE WARMUP_NS DURATION_NS
//
// Times one verbs call. One RC queue pair sends to another of this process, and
// each has a CQ of its own. A batch posts BATCH receives, posts BATCH signalled
// Sends, waits for their completions, and takes the receives' completions, all
// with a call for each. Only the step that CALL names is on the clock. A batch of
// empty polls has no other step.
//
// It prints "timed CALLS NANOSECONDS MESSAGES". ../callstwin.go does the same
// from Go; change both together.

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCH = 64, PORT = 1 };

enum step { POST_RECVS, POST_SENDS, AWAIT_SENDS, TAKE_RECEIVES, POLL_EMPTY };

static const struct call {
	const char *name;
	enum step timed;
	bool extended; // by ibv_wr_* and ibv_start_poll
} calls[] = {
	{"poll-empty", POLL_EMPTY, false},
	{"poll-one", TAKE_RECEIVES, false},
	{"post-recv", POST_RECVS, false},
	{"post-send", POST_SENDS, false},
	{"start-poll-empty", POLL_EMPTY, true},
	{"start-poll-one", TAKE_RECEIVES, true},
	{"wr-send", POST_SENDS, true},
};

// The extended forms are null unless the call uses them.
struct end {
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cq_ex;
	struct ibv_sge buffer;
};

static struct end sender, receiver;
static long long messages;

static void require(bool ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "calls: %s failed\n", what);
		exit(1);
	}
}

static long long now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static struct end new_end(struct ibv_pd *pd, struct ibv_sge buffer, bool extended)
{
	struct end e = {.buffer = buffer};
	if (extended) {
		struct ibv_cq_init_attr_ex attr = {.cqe = 4 * BATCH, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN};
		require((e.cq_ex = ibv_create_cq_ex(pd->context, &attr)), "ibv_create_cq_ex");
		e.cq = ibv_cq_ex_to_cq(e.cq_ex);
	} else {
		require((e.cq = ibv_create_cq(pd->context, 4 * BATCH, NULL, NULL, 0)), "ibv_create_cq");
	}
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = e.cq,
		.recv_cq = e.cq,
		.cap = {.max_send_wr = 2 * BATCH, .max_recv_wr = 2 * BATCH, .max_send_sge = 1, .max_recv_sge = 1},
		.comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	require((e.qp = ibv_create_qp_ex(pd->context, &attr)), "ibv_create_qp_ex");
	if (extended)
		require((e.qp_ex = ibv_qp_to_qp_ex(e.qp)), "ibv_qp_to_qp_ex");
	return e;
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_port_attr port;
	require(!ibv_query_port(qp->context, PORT, &port), "ibv_query_port");
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.path_mtu = port.active_mtu,
		.dest_qp_num = peer->qp_num,
		.ah_attr = {.dlid = port.lid, .port_num = PORT},
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	attr.qp_state = IBV_QPS_INIT;
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), "the move to INIT");
	attr.qp_state = IBV_QPS_RTR;
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), "the move to RTR");
	attr.qp_state = IBV_QPS_RTS;
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		IBV_QP_MAX_QP_RD_ATOMIC), "the move to RTS");
}

static void set_up(uint32_t size, bool extended)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	require(devices && devices[0], "ibv_get_device_list");
	struct ibv_context *context = ibv_open_device(devices[0]);
	require(context, "ibv_open_device");
	struct ibv_pd *pd = ibv_alloc_pd(context);
	require(pd, "ibv_alloc_pd");
	char *memory = calloc(2, size);
	require(memory, "calloc");
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 2 * (size_t)size, IBV_ACCESS_LOCAL_WRITE);
	require(mr, "ibv_reg_mr");
	sender = new_end(pd, (struct ibv_sge){(uintptr_t)memory, size, mr->lkey}, extended);
	receiver = new_end(pd, (struct ibv_sge){(uintptr_t)memory + size, size, mr->lkey}, extended);
	connect_to(sender.qp, receiver.qp);
	connect_to(receiver.qp, sender.qp);
}

// Takes one completion, if there is one, and its length.
static bool poll_one(const struct end *e, uint32_t *length)
{
	if (!e->cq_ex) {
		struct ibv_wc wc;
		int n = ibv_poll_cq(e->cq, 1, &wc);
		if (n == 0)
			return false;
		require(n == 1 && wc.status == IBV_WC_SUCCESS, "ibv_poll_cq");
		*length = wc.byte_len;
		return true;
	}
	struct ibv_poll_cq_attr attr = {0};
	int err = ibv_start_poll(e->cq_ex, &attr);
	if (err == ENOENT)
		return false;
	require(!err && e->cq_ex->status == IBV_WC_SUCCESS, "ibv_start_poll");
	*length = ibv_wc_read_byte_len(e->cq_ex);
	ibv_end_poll(e->cq_ex);
	return true;
}

static void post_recvs(void)
{
	struct ibv_recv_wr wr = {.sg_list = &receiver.buffer, .num_sge = 1}, *bad;
	for (int i = 0; i < BATCH; i++)
		require(!ibv_post_recv(receiver.qp, &wr, &bad), "ibv_post_recv");
}

static void post_sends(void)
{
	struct ibv_send_wr wr = {.sg_list = &sender.buffer, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	struct ibv_qp_ex *qp = sender.qp_ex;
	for (int i = 0; i < BATCH; i++) {
		if (!qp) {
			require(!ibv_post_send(sender.qp, &wr, &bad), "ibv_post_send");
			continue;
		}
		ibv_wr_start(qp);
		qp->wr_id = 0;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, sender.buffer.lkey, sender.buffer.addr, sender.buffer.length);
		require(!ibv_wr_complete(qp), "ibv_wr_complete");
	}
	messages += BATCH;
}

static void await_sends(void)
{
	uint32_t unused;
	for (int left = BATCH; left > 0;)
		left -= poll_one(&sender, &unused);
}

static void take_receives(void)
{
	uint32_t length;
	for (int i = 0; i < BATCH; i++)
		require(poll_one(&receiver, &length) && length == receiver.buffer.length, "taking the receive of a completed Send");
}

static void poll_empty(void)
{
	uint32_t unused;
	for (int i = 0; i < BATCH; i++)
		require(!poll_one(&receiver, &unused), "polling an empty queue");
}

// Returns the nanoseconds of the timed step.
static long long batch(enum step timed)
{
	static void (*const steps[])(void) = {post_recvs, post_sends, await_sends, take_receives, poll_empty};
	enum step first = timed == POLL_EMPTY ? POLL_EMPTY : POST_RECVS;
	enum step last = timed == POLL_EMPTY ? POLL_EMPTY : TAKE_RECEIVES;
	long long took = 0;
	for (enum step s = first; s <= last; s++) {
		long long start = now();
		steps[s]();
		if (s == timed)
			took = now() - start;
	}
	return took;
}

struct result {
	long long calls, nanoseconds;
};

static struct result run(enum step timed, long long duration)
{
	struct result r = {0};
	for (long long start = now(); now() - start < duration; r.calls += BATCH)
		r.nanoseconds += batch(timed);
	return r;
}

int main(int argc, char **argv)
{
	const struct call *call = NULL;
	for (size_t i = 0; argc == 5 && i < sizeof calls / sizeof *calls; i++)
		if (!strcmp(argv[1], calls[i].name))
			call = &calls[i];
	if (!call) {
		fprintf(stderr, "usage: calls CALL SIZE WARMUP_NS DURATION_NS\n");
		return 2;
	}
	set_up(atoi(argv[2]), call->extended);
	batch(POST_SENDS); // so that even an empty poll has a working connection to look at
	run(call->timed, atoll(argv[3]));
	struct result r = run(call->timed, atoll(argv[4]));
	printf("timed %lld %lld %lld\n", r.calls, r.nanoseconds, messages);
	return 0;
}
