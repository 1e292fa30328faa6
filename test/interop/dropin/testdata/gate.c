// Programs that a CI job should, and should not, take for having used Weft.
#include "endpoint.h"

static enum ibv_wc_status write_with_key(uint32_t flipped)
{
	struct endpoint *e = open_loop();
	struct ibv_sge sge = buffer(e, 0, 64);
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = {(uintptr_t)e->memory + 64, e->mr->rkey ^ flipped}};

	CHECK(ibv_post_send(e->qp, &wr, &bad) == 0);
	return next(e).status;
}

static void idle(void) { open_loop(); }
static void received(void) { echo(open_loop(), 1); }
static void written(void) { CHECK(write_with_key(0) == IBV_WC_SUCCESS); }
static void refused(void) { CHECK(write_with_key(1) != IBV_WC_SUCCESS); }

SCENARIOS(SCENARIO(idle), SCENARIO(received), SCENARIO(written), SCENARIO(refused))
