// How requests and completions cross from C: lists, batches, and addresses of every kind.
#include "endpoint.h"

#include <arpa/inet.h>

enum { LONG = 50 };

// The list is longer than the library translates at once, in requests and in buffers.
static void long_lists(void)
{
	struct endpoint *e = open_loop();
	struct ibv_sge gather[LONG][8], scatter[LONG][2];
	struct ibv_send_wr sends[LONG], *bad_send = NULL;
	struct ibv_recv_wr receives[LONG], *bad_receive = NULL;
	struct ibv_wc wc[2 * LONG];

	for (int i = 0; i < 2048; i++)
		e->memory[i] = i * 7;
	for (int i = 0; i < LONG; i++) {
		for (int j = 0; j < 8; j++)
			gather[i][j] = buffer(e, 8 * i + j, 1);
		scatter[i][0] = buffer(e, 2048 + 8 * i, 3);
		scatter[i][1] = buffer(e, 2048 + 8 * i + 3, 5);
		receives[i] = (struct ibv_recv_wr){i, i + 1 < LONG ? &receives[i + 1] : NULL, scatter[i], 2};
		sends[i] = (struct ibv_send_wr){.wr_id = i, .next = i + 1 < LONG ? &sends[i + 1] : NULL, .sg_list = gather[i], .num_sge = 8,
						.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(i), .send_flags = i % 2 ? IBV_SEND_INLINE : 0};
	}
	CHECK(ibv_post_recv(e->qp, receives, &bad_receive) == 0 && ibv_post_send(e->qp, sends, &bad_send) == 0);
	CHECK(!bad_send && !bad_receive);
	for (int got = 0, count; got < LONG; got += count)
		CHECK((count = ibv_poll_cq(e->cq, 2 * LONG - got, wc + got)) >= 0);
	for (unsigned i = 0; i < LONG; i++)
		CHECK(wc[i].wr_id == i && wc[i].opcode == IBV_WC_RECV && wc[i].byte_len == 8 &&
		      wc[i].wc_flags == IBV_WC_WITH_IMM && ntohl(wc[i].imm_data) == i);
	CHECK(memcmp(e->memory, e->memory + 2048, 8 * LONG) == 0);

	// None of those Sends was signalled, so each still has its place.
	CHECK(ibv_post_recv(e->qp, receives, &bad_receive) == 0);
	CHECK(ibv_post_recv(e->qp, receives, &bad_receive) == ENOMEM && bad_receive == &receives[DEPTH - LONG]);
	sends[5].num_sge = -1;
	CHECK(ibv_post_send(e->qp, sends, &bad_send) == EINVAL && bad_send == &sends[5]);
	sends[5].num_sge = 8;
	CHECK(ibv_post_send(e->qp, sends, &bad_send) == ENOMEM && bad_send == &sends[DEPTH - LONG - 5]);
}

static int send_batch(struct endpoint *e, int count, size_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
	char data[100];

	ibv_wr_start(qp);
	for (int i = 0; i < count; i++) {
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		memset(data, count, sizeof data);
		ibv_wr_set_inline_data(qp, data, i + 1 < count ? 8 : length);
		memset(data, 0, sizeof data);
	}
	return ibv_wr_complete(qp);
}

static void batch_is_all_or_nothing(void)
{
	struct endpoint *e = open_loop();

	CHECK(send_batch(e, LONG, 8) == 0);
	CHECK(send_batch(e, LONG, 8) == ENOMEM && send_batch(e, 2 * DEPTH, 8) == ENOMEM && send_batch(e, 2, 100) == EINVAL);
	CHECK(send_batch(e, 0, 8) == 0 && send_batch(e, DEPTH - LONG, 8) == 0);
	for (int i = 0; i < DEPTH; i++) {
		CHECK(post_recv(e) == 0 && next(e).status == IBV_WC_SUCCESS && next(e).status == IBV_WC_SUCCESS);
		CHECK(e->memory[64] == (i < LONG ? LONG : DEPTH - LONG));
	}
}

enum last_request { GOOD_BIND, BIND_WITH_FOREIGN_KEY, BIND_OF_NO_REGION, SHORT_ATOMIC, LAST_REQUESTS };

// The bad request comes after more than a list's translation takes at once.
static void batch_with_a_bad_request_posts_nothing(void)
{
	struct endpoint *e = open_loop();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
	struct ibv_mr *mr = ibv_reg_mr(e->pd, e->memory, 64, ALL_ACCESS | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(e->pd, IBV_MW_TYPE_2);
	uint32_t key = ibv_inc_rkey(mw->rkey);

	for (int last = LAST_REQUESTS - 1; last >= GOOD_BIND; last--) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		qp->wr_id = last;
		for (int i = 0; i < LONG; i++) {
			ibv_wr_rdma_write(qp, e->mr->rkey, (uintptr_t)e->memory + 100 + last);
			ibv_wr_set_inline_data(qp, "x", 1);
		}
		if (last == SHORT_ATOMIC) {
			ibv_wr_atomic_fetch_add(qp, e->mr->rkey, (uintptr_t)e->memory, 1);
			ibv_wr_set_sge(qp, e->mr->lkey, (uintptr_t)e->memory, 4);
		} else {
			ibv_wr_bind_mw(qp, mw, last == BIND_WITH_FOREIGN_KEY ? key ^ 0x100 : key, &(struct ibv_mw_bind_info){
				last == BIND_OF_NO_REGION ? NULL : mr, (uintptr_t)e->memory, 64, IBV_ACCESS_REMOTE_WRITE});
			ibv_wr_rdma_write(qp, key, (uintptr_t)e->memory);
			ibv_wr_set_inline_data(qp, "bound", 6);
		}
		CHECK((ibv_wr_complete(qp) == 0) == (last == GOOD_BIND));
	}
	for (int i = 0; i < LONG + 2; i++) {
		struct ibv_wc wc = next(e);
		CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == GOOD_BIND && wc.opcode == (i == LONG ? IBV_WC_BIND_MW : IBV_WC_RDMA_WRITE));
	}
	CHECK(strcmp(e->memory, "bound") == 0 && memcmp(e->memory + 100, "x\0\0", LAST_REQUESTS) == 0);
	echo(e, 1);
}

static enum ibv_wc_status write_from(struct endpoint *e, struct ibv_sge from, uint64_t to, uint32_t rkey)
{
	struct ibv_send_wr wr = {.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
				 .wr.rdma = {to, rkey}}, *bad;

	CHECK(ibv_post_send(e->qp, &wr, &bad) == 0);
	return next(e).status;
}

static void regions_with_own_addresses(void)
{
	struct endpoint *e = open_loop();
	struct ibv_mr *zero = ibv_reg_mr_iova(e->pd, e->memory, 100, 0, ALL_ACCESS);
	struct ibv_mr *high = ibv_reg_mr_iova(e->pd, e->memory + 100, 100, 0xffff000000000000, ALL_ACCESS);

	strcpy(e->memory + 10, "hello");
	CHECK(zero && high && write_from(e, (struct ibv_sge){10, 6, zero->lkey}, 0xffff000000000014, high->rkey) == IBV_WC_SUCCESS);
	CHECK(write_from(e, (struct ibv_sge){0xffff000000000014, 6, high->lkey}, 0, zero->rkey) == IBV_WC_SUCCESS);
	CHECK(strcmp(e->memory + 120, "hello") == 0 && strcmp(e->memory, "hello") == 0);
	echo(e, 1);
}

static void wild_addresses(void)
{
	const uint64_t addresses[] = {0, 8, 4096, 1ull << 47, 1ull << 56, -8};

	for (size_t i = 0; i < sizeof addresses / sizeof *addresses; i++) {
		struct endpoint *e = open_loop();

		echo(e, 1);
		CHECK(!ibv_reg_mr(e->pd, (void *)addresses[i], 64, ALL_ACCESS) && errno == EFAULT);
		CHECK(!ibv_reg_mr(e->pd, e->memory, SIZE_MAX - i, ALL_ACCESS) && errno == EFAULT);
		CHECK(write_from(e, (struct ibv_sge){addresses[i], 64, e->mr->lkey}, (uintptr_t)e->memory, e->mr->rkey) == IBV_WC_LOC_PROT_ERR);
	}
}

SCENARIOS(SCENARIO(long_lists), SCENARIO(batch_is_all_or_nothing), SCENARIO(batch_with_a_bad_request_posts_nothing),
	  SCENARIO(regions_with_own_addresses), SCENARIO(wild_addresses))
