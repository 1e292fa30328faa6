// The ibv_wr_* interface. Its calls fill in ordinary requests, and ibv_wr_complete posts
// them, so that a batch enters Go once.

#include <stdlib.h>
#include <string.h>

#include "ibverbs.h"

struct weft_batch {
	struct ibv_qp_cap capacity;
	unsigned count;
	enum weft_mistake mistake; // the first
	struct ibv_sge *buffers;   // max_send_sge for each request
	char *data;                // max_inline_data for each
	struct ibv_send_wr spare;  // takes the calls for a request that has no place
	struct ibv_send_wr requests[];
};

static struct weft_batch *batch_of(struct ibv_qp_ex *qp)
{
	return ((struct weft_qp *)qp)->batch;
}

static struct ibv_send_wr *spoil(struct weft_batch *batch, enum weft_mistake mistake)
{
	if (!batch->mistake)
		batch->mistake = mistake;
	return &batch->spare;
}

static struct ibv_send_wr *begin(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode)
{
	struct weft_batch *batch = batch_of(qp);

	if (batch->count == batch->capacity.max_send_wr)
		return spoil(batch, WEFT_TOO_MANY_REQUESTS);
	struct ibv_send_wr *wr = &batch->requests[batch->count];
	wr->wr_id = qp->wr_id;
	wr->next = wr + 1;
	wr->sg_list = batch->buffers + (size_t)batch->count++ * batch->capacity.max_send_sge;
	wr->num_sge = 0;
	wr->opcode = opcode;
	wr->send_flags = qp->wr_flags & ~IBV_SEND_INLINE;
	wr->wr.ud.ah = NULL;
	return wr;
}

static struct ibv_send_wr *latest(struct weft_batch *batch)
{
	return batch->count ? &batch->requests[batch->count - 1] : spoil(batch, WEFT_NO_REQUEST_BEGUN);
}

static struct ibv_send_wr *begin_rdma(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t address)
{
	struct ibv_send_wr *wr = begin(qp, opcode);

	wr->wr.rdma.rkey = rkey;
	wr->wr.rdma.remote_addr = address;
	return wr;
}

static struct ibv_send_wr *begin_atomic(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, uint64_t operand)
{
	struct ibv_send_wr *wr = begin(qp, opcode);

	wr->wr.atomic.rkey = rkey;
	wr->wr.atomic.remote_addr = address;
	wr->wr.atomic.compare_add = operand;
	return wr;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin(qp, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm)
{
	begin(qp, IBV_WR_SEND_WITH_IMM)->imm_data = imm;
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	begin_rdma(qp, IBV_WR_RDMA_READ, rkey, address);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	begin_rdma(qp, IBV_WR_RDMA_WRITE, rkey, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 imm)
{
	begin_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address)->imm_data = imm;
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, uint64_t add)
{
	begin_atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, add);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap)
{
	begin_atomic(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare)->wr.atomic.swap = swap;
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	struct ibv_send_wr *wr = begin(qp, IBV_WR_BIND_MW);

	wr->bind_mw.mw = mw;
	wr->bind_mw.rkey = rkey;
	wr->bind_mw.bind_info = *info;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct ibv_send_wr *wr = latest(batch_of(qp));

	wr->wr.ud.ah = ah;
	wr->wr.ud.remote_qpn = qpn;
	wr->wr.ud.remote_qkey = qkey;
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	struct weft_batch *batch = batch_of(qp);
	struct ibv_send_wr *wr = latest(batch);

	if (count > batch->capacity.max_send_sge)
		spoil(batch, WEFT_TOO_MANY_BUFFERS);
	if (batch->mistake)
		return;
	for (size_t i = 0; i < count; i++)
		wr->sg_list[i] = list[i];
	wr->num_sge = count;
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
	wr_set_sge_list(qp, 1, &(struct ibv_sge){address, length, lkey});
}

// The program may reuse its data as soon as this returns.
static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
	struct weft_batch *batch = batch_of(qp);
	struct ibv_send_wr *wr = latest(batch);
	size_t length = 0, room = batch->capacity.max_inline_data;

	if (batch->mistake)
		return;
	char *data = batch->data + (batch->count - 1) * room;
	for (size_t i = 0; i < count; length += list[i++].length) {
		if (list[i].length > room - length) {
			spoil(batch, WEFT_TOO_MUCH_INLINE);
			return;
		}
		memcpy(data + length, list[i].addr, list[i].length);
	}
	wr->send_flags |= IBV_SEND_INLINE;
	wr_set_sge(qp, 0, (uintptr_t)data, length);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
	wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){address, length});
}

static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, const void *word)
{
	begin_rdma(qp, IBV_WR_ATOMIC_WRITE, rkey, address);
	wr_set_inline_data(qp, (void *)word, sizeof(uint64_t));
}

static void wr_start(struct ibv_qp_ex *qp)
{
	lock_for_call(&qp->qp_base.mutex);
	batch_of(qp)->count = 0;
	batch_of(qp)->mistake = WEFT_NO_MISTAKE;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	pthread_mutex_unlock(&qp->qp_base.mutex);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct weft_batch *batch = batch_of(qp);

	if (batch->count)
		latest(batch)->next = NULL;
	int error = WEFT_CALL(weft_ibv_wr_complete, &qp->qp_base, batch->requests, batch->count, batch->mistake);
	pthread_mutex_unlock(&qp->qp_base.mutex);
	return weft_as_errno(error);
}

int add_batch(struct weft_qp *whole, const struct ibv_qp_cap *capacity)
{
	size_t requests = capacity->max_send_wr, buffers = requests * capacity->max_send_sge;
	struct weft_batch *batch = calloc(1, sizeof *batch + requests * sizeof *batch->requests +
					     buffers * sizeof *batch->buffers + requests * capacity->max_inline_data);
	struct ibv_qp_ex *qp = &whole->ex;

	if (!batch)
		return ENOMEM;
	batch->capacity = *capacity;
	batch->buffers = (struct ibv_sge *)(batch->requests + requests);
	batch->data = (char *)(batch->buffers + buffers);
	whole->batch = batch;

	qp->wr_start = wr_start;
	qp->wr_complete = wr_complete;
	qp->wr_abort = wr_abort;
	qp->wr_send = wr_send;
	qp->wr_send_imm = wr_send_imm;
	qp->wr_send_inv = wr_send_inv;
	qp->wr_local_inv = wr_local_inv;
	qp->wr_rdma_read = wr_rdma_read;
	qp->wr_rdma_write = wr_rdma_write;
	qp->wr_rdma_write_imm = wr_rdma_write_imm;
	qp->wr_atomic_fetch_add = wr_atomic_fetch_add;
	qp->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
	qp->wr_atomic_write = wr_atomic_write;
	qp->wr_bind_mw = wr_bind_mw;
	qp->wr_set_ud_addr = wr_set_ud_addr;
	qp->wr_set_sge = wr_set_sge;
	qp->wr_set_sge_list = wr_set_sge_list;
	qp->wr_set_inline_data = wr_set_inline_data;
	qp->wr_set_inline_data_list = wr_set_inline_data_list;
	return 0;
}
