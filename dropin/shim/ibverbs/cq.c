// Completion queues, in both interfaces, and completion channels.

#include "ibverbs.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = NULL;

	return WEFT_AS_POINTER(WEFT_CALL(weft_ibv_create_comp_channel, context, &channel), channel);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_destroy_comp_channel, channel));
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	struct ibv_cq *notified = NULL;

	if (weft_as_errno(AWAIT_EVENT(weft_ibv_get_cq_event, channel, channel->fd, &notified)))
		return -1;
	*cq = notified;
	*cq_context = notified->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	WEFT_CALL(weft_ibv_ack_cq_events, cq, count);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_req_notify_cq, cq, solicited_only));
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int count, error = WEFT_CALL(weft_ibv_poll_cq, cq, room, wc, &count);

	return error ? -weft_as_errno(error) : count;
}

// The extended interface takes one completion at a time: any that were taken ahead would
// be missed by a program that then sleeps on its channel.

static struct ibv_wc *current(struct ibv_cq_ex *cq)
{
	return &((struct weft_cq *)cq)->current;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	int count = poll_cq(ibv_cq_ex_to_cq(cq), 1, current(cq));

	if (count <= 0)
		return count ? -count : ENOENT;
	cq->wr_id = current(cq)->wr_id;
	cq->status = current(cq)->status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *cq)
{
	pthread_mutex_unlock(&cq->mutex);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	if (attr && attr->comp_mask)
		return EINVAL;
	lock_for_call(&cq->mutex);
	int error = next_poll(cq);
	if (error)
		end_poll(cq);
	return error;
}

#define READERS(each)                                   \
	each(enum ibv_wc_opcode, opcode)                \
	each(uint32_t, vendor_err)                      \
	each(uint32_t, byte_len)                        \
	each(__be32, imm_data)                          \
	each(uint32_t, qp_num)                          \
	each(uint32_t, src_qp)                          \
	each(unsigned, wc_flags)                        \
	each(uint32_t, slid)                            \
	each(uint8_t, sl)                               \
	each(uint8_t, dlid_path_bits)
#define DEFINE_READER(type, name) static type read_##name(struct ibv_cq_ex *cq) { return current(cq)->name; }
#define INSTALL_READER(type, name) cq->read_##name = read_##name;

READERS(DEFINE_READER)

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct weft_cq *made = NULL;

	if (weft_as_errno(WEFT_CALL(weft_ibv_create_cq, context, attr, &made)))
		return NULL;
	struct ibv_cq_ex *cq = &made->ex;
	cq->cq_context = attr->cq_context;
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	READERS(INSTALL_READER)
	return cq;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context, struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex attr = {.cqe = size, .cq_context = cq_context, .channel = channel, .comp_vector = vector};

	return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq, int size)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_resize_cq, cq, size));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_destroy_cq, cq));
}

void add_cq_operations(struct verbs_context *context)
{
	context->context.ops.poll_cq = poll_cq;
	context->context.ops.req_notify_cq = req_notify_cq;
	context->create_cq_ex = create_cq_ex;
}
