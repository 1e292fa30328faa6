// Queue pairs and shared receive queues.

#include <stdlib.h>

#include "ibverbs.h"

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	struct weft_qp *made = NULL;

	(void)context; // the PD names it
	if (weft_as_errno(WEFT_CALL(weft_ibv_create_qp, attr, &made)))
		return NULL;
	struct ibv_qp *qp = &made->ex.qp_base;
	qp->qp_context = attr->qp_context;
	int error = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? add_batch(made, &attr->cap) : 0;
	if (error)
		ibv_destroy_qp(qp);
	return WEFT_AS_POINTER(error, qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex extended = {
		.qp_context = attr->qp_context, .send_cq = attr->send_cq, .recv_cq = attr->recv_cq, .srq = attr->srq,
		.cap = attr->cap, .qp_type = attr->qp_type, .sq_sig_all = attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
	struct ibv_qp *qp = create_qp_ex(NULL, &extended);

	attr->cap = extended.cap;
	return qp;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	struct weft_qp *whole = (struct weft_qp *)qp;

	return WEFT_AS_POINTER(whole->batch ? 0 : EOPNOTSUPP, &whole->ex);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_modify_qp, qp, attr, mask));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_init_attr found = {0};
	int error = WEFT_CALL(weft_ibv_query_qp, qp, attr, &found);

	(void)mask; // it names the least to return
	if (!error && init) {
		*init = found;
		init->qp_context = qp->qp_context;
	}
	return weft_as_errno(error);
}

// Only the last 8 bytes of a Write are sure to land last.
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	(void)qp, (void)op, (void)flags;
	return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid)
{
	(void)lid;
	return weft_as_errno(WEFT_CALL(weft_ibv_attach_mcast, qp, (union ibv_gid *)group));
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid)
{
	(void)lid;
	return weft_as_errno(WEFT_CALL(weft_ibv_detach_mcast, qp, (union ibv_gid *)group));
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct weft_batch *batch = qp ? ((struct weft_qp *)qp)->batch : NULL;
	int error = WEFT_CALL(weft_ibv_destroy_qp, qp);

	if (!error)
		free(batch);
	return weft_as_errno(error);
}

// POST leaves *bad alone unless the call fails, and blames the first request if Go names none.
#define POST(function, object, wr, bad) ({                              \
	__typeof__(wr) refused_ = wr;                                   \
	int result_ = WEFT_CALL(function, object, wr, &refused_);       \
	if (__builtin_expect(result_, 0) && bad)                        \
		*bad = refused_;                                        \
	weft_as_errno(result_);                                         \
})

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return POST(weft_ibv_post_send, qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(weft_ibv_post_recv, qp, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(weft_ibv_post_srq_recv, srq, wr, bad);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq *srq = NULL;

	if (weft_as_errno(WEFT_CALL(weft_ibv_create_srq, pd, attr, &srq)))
		return NULL;
	srq->srq_context = attr->srq_context;
	return srq;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_modify_srq, srq, attr, mask));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_query_srq, srq, attr));
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_destroy_srq, srq));
}

void add_qp_operations(struct verbs_context *context)
{
	context->context.ops.post_send = post_send;
	context->context.ops.post_recv = post_recv;
	context->context.ops.post_srq_recv = post_srq_recv;
	context->create_qp_ex = create_qp_ex;
}
