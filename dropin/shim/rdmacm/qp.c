// The queues that librdmacm makes for an identifier, and the endpoints that come with them.
#include <rdma/rdma_verbs.h>
#include <string.h>

#include "rdmacm.h"

static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
	if (*cq)
		ibv_destroy_cq(*cq);
	if (*channel)
		ibv_destroy_comp_channel(*channel);
	*cq = NULL;
	*channel = NULL;
}

// Programs that fill these fields in themselves may name one queue or channel twice.
static void destroy_cqs(struct rdma_cm_id *id)
{
	int error = errno;
	if (id->send_cq == id->recv_cq)
		id->send_cq = NULL;
	if (id->send_cq_channel == id->recv_cq_channel)
		id->send_cq_channel = NULL;
	destroy_cq(&id->send_cq, &id->send_cq_channel);
	destroy_cq(&id->recv_cq, &id->recv_cq_channel);
	errno = error;
}

// supply_cq gives a queue that has no CQ the identifier's, which it makes if need be.
static bool supply_cq(struct rdma_cm_id *id, struct ibv_cq **wanted, uint32_t size, struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
	if (!*wanted && !*cq && (*channel = ibv_create_comp_channel(id->verbs)))
		*cq = ibv_create_cq(id->verbs, size ?: 1, id, *channel, 0);
	return (*wanted = *wanted ?: *cq);
}

static int check_device(const char *call, struct rdma_cm_id *id, struct ibv_pd *pd, const void *attr)
{
	if (!id || !attr)
		return misuse(call, "the identifier or the attributes are NULL");
	if (!id->verbs)
		return misuse(call, "the identifier has no device; bind it to one address, or resolve one");
	if (pd && pd->context != id->verbs)
		return misuse(call, "the protection domain is not of id->verbs, but of a context that the program opened");
	return 0;
}

WEFT_PUBLIC int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	const char *call = "rdma_create_qp";
	struct ibv_pd *pd = attr && attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL;
	if (check_device(call, id, pd, attr))
		return -1;
	if (id->qp)
		return misuse(call, "the identifier already has a queue pair");
	if ((id->send_cq && attr->send_cq && id->send_cq != attr->send_cq) || (id->recv_cq && attr->recv_cq && id->recv_cq != attr->recv_cq))
		return misuse(call, "the identifier already has another CQ");
	attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
	attr->pd = pd ?: id->pd;
	attr->srq = attr->srq ?: id->srq;
	if (supply_cq(id, &attr->send_cq, attr->cap.max_send_wr, &id->send_cq, &id->send_cq_channel) &&
	    supply_cq(id, &attr->recv_cq, attr->cap.max_recv_wr, &id->recv_cq, &id->recv_cq_channel))
		id->qp = ibv_create_qp_ex(id->verbs, attr);
	if (!id->qp) {
		destroy_cqs(id);
		return -1;
	}
	int error = WEFT_CALL(weft_rdma_create_qp, id_of(id));
	if (error)
		rdma_destroy_qp(id);
	else
		id->pd = attr->pd;
	return weft_as_minus_one(error);
}

// The extended attributes begin with the plain ones.
WEFT_PUBLIC int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (!attr)
		return rdma_create_qp_ex(id, NULL);
	const size_t common = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
	struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
	memcpy(&extended, attr, common);
	int result = rdma_create_qp_ex(id, &extended);
	if (!result)
		memcpy(attr, &extended, common);
	return result;
}

WEFT_PUBLIC void rdma_destroy_qp(struct rdma_cm_id *id)
{
	struct ibv_qp *qp = id ? id->qp : NULL;
	if (WEFT_CALL(weft_rdma_destroy_qp, id_of(id)))
		return;
	if (qp)
		ibv_destroy_qp(qp);
	destroy_cqs(id);
}

WEFT_PUBLIC int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
	const char *call = "rdma_create_srq";
	struct ibv_pd *pd = attr && attr->comp_mask & IBV_SRQ_INIT_ATTR_PD ? attr->pd : NULL;
	if (check_device(call, id, pd, attr))
		return -1;
	if (id->srq || !(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE))
		return misuse(call, "the identifier already has an SRQ, or the attributes have no type");
	attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
	attr->pd = pd ?: id->pd;
	return (id->srq = ibv_create_srq_ex(id->verbs, attr)) ? 0 : -1;
}

WEFT_PUBLIC int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	if (!attr)
		return rdma_create_srq_ex(id, NULL);
	struct ibv_srq_init_attr_ex extended = {
		.srq_context = attr->srq_context, .attr = attr->attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, .srq_type = IBV_SRQT_BASIC, .pd = pd,
	};
	int result = rdma_create_srq_ex(id, &extended);
	attr->attr = extended.attr;
	return result;
}

WEFT_PUBLIC void rdma_destroy_srq(struct rdma_cm_id *id)
{
	if (id && id->srq && !ibv_destroy_srq(id->srq))
		id->srq = NULL;
}

static int set_up_passive(struct rdma_cm_id *id, struct rdma_addrinfo *info, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	id->pd = pd;
	if ((id_of(id)->requests_get_qp = attr))
		id_of(id)->request_qp = *attr;
	return rdma_bind_addr(id, info->ai_src_addr);
}

static int set_up_active(struct rdma_cm_id *id, struct rdma_addrinfo *info, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (rdma_resolve_addr(id, info->ai_src_addr, info->ai_dst_addr, 0) || rdma_resolve_route(id, 0))
		return -1;
	return attr ? rdma_create_qp(id, pd, attr) : 0;
}

WEFT_PUBLIC int rdma_create_ep(struct rdma_cm_id **out, struct rdma_addrinfo *info, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (!out || !info)
		return misuse(__func__, "the address or the place for the identifier is NULL");
	struct rdma_cm_id *id;
	if (create_id(NULL, &id, NULL, info->ai_port_space, info->ai_qp_type))
		return -1;
	if (attr)
		attr->qp_type = info->ai_qp_type;
	if ((info->ai_flags & RAI_PASSIVE ? set_up_passive : set_up_active)(id, info, pd, attr)) {
		int error = errno;
		rdma_destroy_ep(id);
		return weft_as_minus_one(error);
	}
	*out = id;
	return 0;
}

WEFT_PUBLIC void rdma_destroy_ep(struct rdma_cm_id *id)
{
	if (id && id->qp)
		rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	rdma_destroy_id(id);
}

WEFT_PUBLIC int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **out)
{
	if (!out || !is_synchronous(listener))
		return misuse(__func__, "it needs an identifier that has no event channel, and a place for the request's");
	if (await_outcome(listener))
		return -1;
	struct rdma_cm_event *event = listener->event;
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
		return misuse(__func__, "the identifier is not listening");
	struct rdma_cm_id *id = event->id;
	id->event = event;
	listener->event = NULL;
	struct ibv_qp_init_attr attr = id_of(listener)->request_qp;
	if (id_of(listener)->requests_get_qp && rdma_create_qp(id, listener->pd, &attr)) {
		int error = errno;
		rdma_destroy_id(id);
		return weft_as_minus_one(error);
	}
	*out = id;
	return 0;
}
