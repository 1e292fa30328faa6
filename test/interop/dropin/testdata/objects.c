// The calls on regions, windows and queues that rdma-core's own tests leave out.
#include <fcntl.h>
#include <poll.h>

#include "endpoint.h"

static enum ibv_wc_status do_request(struct endpoint *e, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	wr.send_flags |= IBV_SEND_SIGNALED;
	CHECK(ibv_post_send(e->qp, &wr, &bad) == 0);
	return next(e).status;
}

static enum ibv_wc_status do_write(struct endpoint *e, struct ibv_sge from, uint64_t to, uint32_t rkey)
{
	return do_request(e, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .sg_list = &from, .num_sge = 1, .wr.rdma = {to, rkey}});
}

static struct ibv_qp *other_qp(struct endpoint *e, struct ibv_srq *srq, uint32_t max_inline, uint64_t operations)
{
	struct ibv_qp *qp = ibv_create_qp_ex(e->context, &(struct ibv_qp_init_attr_ex){
		.send_cq = e->cq, .recv_cq = e->cq, .srq = srq, .cap = {DEPTH, DEPTH, 1, 1, max_inline}, .qp_type = IBV_QPT_RC, .pd = e->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = operations});

	CHECK(qp);
	return qp;
}

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	CHECK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE) == 0);
}

static void reregistration_keeps_keys(void)
{
	struct endpoint *e = open_loop();
	static char first[8] = "first", second[8] = "second";
	struct ibv_mr *mr = ibv_reg_mr_iova(e->pd, first, sizeof first, 0x100, 0);

	CHECK(mr);
	uint32_t key = mr->lkey;
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE) == IBV_REREG_MR_ERR_INPUT && errno == EINVAL);
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS) == 0 && mr->addr == first);
	CHECK(do_write(e, (struct ibv_sge){0x100, 8, key}, (uintptr_t)e->memory, e->mr->rkey) == IBV_WC_SUCCESS);
	CHECK(strcmp(e->memory, "first") == 0);

	// With other memory, the region loses its own address.
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, sizeof second, 0) == 0);
	CHECK(mr->addr == second && mr->lkey == key && mr->rkey == key);
	CHECK(do_write(e, (struct ibv_sge){(uintptr_t)second, 8, key}, (uintptr_t)e->memory, e->mr->rkey) == IBV_WC_SUCCESS);
	CHECK(strcmp(e->memory, "second") == 0);
	echo(e, 1);
}

static void unbinding_needs_no_region(void)
{
	struct endpoint *e = open_loop();
	struct ibv_mr *mr = ibv_reg_mr(e->pd, e->memory, sizeof e->memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(e->pd, IBV_MW_TYPE_1);
	uintptr_t target = (uintptr_t)e->memory + 64;
	struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = {mr, target, 8, IBV_ACCESS_REMOTE_WRITE}};

	echo(e, 1);
	CHECK(mr && mw && ibv_bind_mw(e->qp, mw, &bind) == 0 && next(e).opcode == IBV_WC_BIND_MW);
	uint32_t key = mw->rkey;
	CHECK(do_write(e, buffer(e, 0, 8), target, key) == IBV_WC_SUCCESS && ibv_dereg_mr(mr) == EBUSY);
	bind.bind_info = (struct ibv_mw_bind_info){0};
	CHECK(ibv_bind_mw(e->qp, mw, &bind) == 0 && next(e).status == IBV_WC_SUCCESS && ibv_dereg_mr(mr) == 0);
	CHECK(do_write(e, buffer(e, 0, 8), target, key) != IBV_WC_SUCCESS);
}

static int write_word(struct endpoint *e, size_t offset, uint64_t word)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(qp, e->mr->rkey, (uintptr_t)e->memory + offset, &word);
	return ibv_wr_complete(qp);
}

static void atomic_write_needs_no_inline_room(void)
{
	struct endpoint *e = open_endpoint();
	uint64_t word = 0x0102030405060708;

	e->qp = other_qp(e, NULL, 1, IBV_QP_EX_WITH_ATOMIC_WRITE);
	connect_to(e, e->qp->qp_num);
	CHECK(write_word(e, 4, word) == EINVAL && write_word(e, 8, word) == 0);
	struct ibv_wc wc = next(e);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_ATOMIC_WRITE && memcmp(e->memory + 8, &word, 8) == 0);
	echo(e, 1);
}

static int modify_srq(struct ibv_srq *srq, uint32_t size, uint32_t limit)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = size, .srq_limit = limit}, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT);
}

static void check_srq(struct ibv_srq *srq, uint32_t size, uint32_t limit)
{
	struct ibv_srq_attr attr;

	CHECK(ibv_query_srq(srq, &attr) == 0 && attr.max_wr == size && attr.srq_limit == limit);
}

static void srq_is_resized_and_runs_low(void)
{
	struct endpoint *e = open_endpoint();
	struct ibv_srq *srq = ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 2, .max_sge = 1}});
	struct ibv_sge sge = buffer(e, 64, 64);
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

	CHECK(srq && modify_srq(srq, 16, 10) == 0);
	for (int i = 0; i < 4; i++)
		CHECK(ibv_post_srq_recv(srq, &wr, &bad) == 0);
	CHECK(modify_srq(srq, 3, 1) == EINVAL && modify_srq(srq, 8, 9) == EINVAL);
	check_srq(srq, 16, 10);
	CHECK(modify_srq(srq, 4, 4) == 0 && ibv_post_srq_recv(srq, &wr, &bad) == ENOMEM);
	CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 5}, IBV_SRQ_MAX_WR) == 0);
	check_srq(srq, 5, 4);

	e->qp = other_qp(e, srq, 0, 0);
	connect_to(e, e->qp->qp_num);
	CHECK(post_send(e) == 0 && next(e).status == IBV_WC_SUCCESS && next(e).status == IBV_WC_SUCCESS);
	struct ibv_async_event event;
	CHECK(poll(&(struct pollfd){e->context->async_fd, POLLIN, 0}, 1, -1) == 1 && ibv_get_async_event(e->context, &event) == 0);
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
	ibv_ack_async_event(&event);
	check_srq(srq, 5, 0);
	CHECK(ibv_destroy_srq(srq) == EBUSY && ibv_destroy_qp(e->qp) == 0 && ibv_destroy_srq(srq) == 0);
}

static void only_its_own_completions_go_with_a_qp(void)
{
	struct endpoint *e = open_loop();
	struct ibv_qp *qps[3]; // one is reset, one is destroyed, and one stays
	struct ibv_recv_wr *bad;
	struct ibv_wc wc;

	echo(e, 1);
	for (int i = 0; i < 3; i++) {
		e->qp = qps[i] = other_qp(e, NULL, 0, 0);
		connect_to(e, e->qp->qp_num);
		move_to(e->qp, IBV_QPS_ERR);
	}
	// Some are taken on the way, so that the rest go round the end of the CQ's ring.
	for (uint64_t id = 0, taken = 0; id < 180; id++) {
		CHECK(ibv_post_recv(qps[id % 3], &(struct ibv_recv_wr){.wr_id = id}, &bad) == 0);
		while (id == 100 && taken < 90)
			CHECK(next(e).wr_id == taken++);
	}
	move_to(qps[0], IBV_QPS_RESET);
	CHECK(ibv_destroy_qp(qps[1]) == 0);
	for (uint64_t id = 92; id < 180; id += 3)
		CHECK(ibv_poll_cq(e->cq, 1, &wc) == 1 && wc.wr_id == id && wc.qp_num == qps[2]->qp_num);
	CHECK(ibv_poll_cq(e->cq, 1, &wc) == 0);
}

static void gid_table_has_empty_entries(void)
{
	struct endpoint *e = open_loop();
	struct ibv_port_attr port;
	union ibv_gid gid;

	CHECK(ibv_query_port(e->context, 1, &port) == 0 && port.gid_tbl_len > 1);
	for (int i = 0; i < port.gid_tbl_len; i++) {
		memset(&gid, 0xFF, sizeof gid);
		CHECK(ibv_query_gid(e->context, 1, i, &gid) == 0 && (gid.global.interface_id != 0) == (i == 0));
	}
	CHECK(ibv_query_gid(e->context, 1, port.gid_tbl_len, &gid) == -1 && errno == EINVAL);
	echo(e, 1);
}

static void command_descriptor_lasts_as_long_as_its_context(void)
{
	struct endpoint *e = open_loop();
	int fd = e->context->cmd_fd;

	echo(e, 1);
	CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC && ibv_close_device(e->context) == 0 && fcntl(fd, F_GETFD) == -1);
}

SCENARIOS(SCENARIO(reregistration_keeps_keys), SCENARIO(unbinding_needs_no_region), SCENARIO(atomic_write_needs_no_inline_room),
	  SCENARIO(srq_is_resized_and_runs_low), SCENARIO(only_its_own_completions_go_with_a_qp),
	  SCENARIO(gid_table_has_empty_entries), SCENARIO(command_descriptor_lasts_as_long_as_its_context))
