// Identifiers: their life, their addresses and their connections.
#include <stdlib.h>

#include "rdmacm.h"

int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *context, enum rdma_port_space space,
	      enum ibv_qp_type type)
{
	if (!out)
		return misuse("rdma_create_id", "the place for the identifier is NULL");
	struct ibv_pd *pd = default_pd();
	struct weft_cm_id *made = pd ? calloc(1, sizeof *made) : NULL;
	if (!made)
		return -1;
	made->default_pd = pd;
	made->synchronous = !channel;
	made->id = (struct rdma_cm_id){.channel = channel ?: rdma_create_event_channel(), .context = context, .ps = space, .qp_type = type};
	int error = made->id.channel ? WEFT_CALL(weft_rdma_create_id, made) : errno;
	if (error) {
		if (!channel && made->id.channel)
			rdma_destroy_event_channel(made->id.channel);
		free(made);
	} else {
		*out = &made->id;
	}
	return weft_as_minus_one(error);
}

WEFT_PUBLIC int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, enum rdma_port_space space)
{
	return create_id(channel, id, context, space, space == RDMA_PS_UDP || space == RDMA_PS_IPOIB ? IBV_QPT_UD : IBV_QPT_RC);
}

WEFT_PUBLIC int rdma_destroy_id(struct rdma_cm_id *id)
{
	release_event(id);
	if (PLAIN(weft_rdma_destroy_id, id))
		return -1;
	if (id_of(id)->synchronous)
		rdma_destroy_event_channel(id->channel);
	rdma_freeaddrinfo(id_of(id)->addrinfo);
	free(id);
	return 0;
}

WEFT_PUBLIC int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	if (!id || (id_of(id)->synchronous && (!channel || channel == id->channel)))
		return misuse(__func__, "the identifier is NULL, or is synchronous and was given no other channel");
	struct rdma_event_channel *from = id->channel, *to = channel ?: rdma_create_event_channel();
	if (!to)
		return -1;
	release_event(id);
	int error = WEFT_CALL(weft_rdma_migrate_id, id_of(id), channel_of(to));
	if (error) {
		if (!channel)
			rdma_destroy_event_channel(to);
		return weft_as_minus_one(error);
	}
	if (id_of(id)->synchronous)
		rdma_destroy_event_channel(from);
	id_of(id)->synchronous = !channel;
	return 0;
}

WEFT_PUBLIC int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t length)
{
	return PLAIN(weft_rdma_set_option, id, level, name, value, length);
}

WEFT_PUBLIC int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	return PLAIN(weft_rdma_bind_addr, id, addr);
}

// Resolving asks only the routing table, so it needs no timeout.
WEFT_PUBLIC int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int timeout)
{
	(void)timeout;
	return COMPLETED(weft_rdma_resolve_addr, id, from, to);
}

WEFT_PUBLIC int rdma_resolve_route(struct rdma_cm_id *id, int timeout)
{
	(void)timeout;
	return COMPLETED(weft_rdma_resolve_route, id);
}

// The port lies at the same place in both families.
WEFT_PUBLIC __be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return id->route.addr.src_sin.sin_port;
}

WEFT_PUBLIC __be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return id->route.addr.dst_sin.sin_port;
}

WEFT_PUBLIC int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	(void)backlog;
	return PLAIN(weft_rdma_listen, id);
}

WEFT_PUBLIC int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	return COMPLETED(weft_rdma_connect, id, param);
}

WEFT_PUBLIC int rdma_establish(struct rdma_cm_id *id)
{
	return PLAIN(weft_rdma_establish, id);
}

WEFT_PUBLIC int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	if (!id || id->qp_type != IBV_QPT_UD)
		return COMPLETED(weft_rdma_accept, id, param);
	int result = PLAIN(weft_rdma_accept, id, param);
	if (!result && is_synchronous(id))
		release_event(id);
	return result;
}

WEFT_PUBLIC int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t length)
{
	return PLAIN(weft_rdma_reject, id, (void *)data, length);
}

WEFT_PUBLIC int rdma_reject_ece(struct rdma_cm_id *id, const void *data, uint8_t length)
{
	return rdma_reject(id, data, length);
}

WEFT_PUBLIC int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return PLAIN(weft_rdma_notify, id, event);
}

WEFT_PUBLIC int rdma_disconnect(struct rdma_cm_id *id)
{
	bool synchronous = is_synchronous(id), event_is_due = false;
	int result = PLAIN(weft_rdma_disconnect, id, &event_is_due);
	return synchronous && event_is_due ? await_outcome(id) : result;
}

WEFT_PUBLIC int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	return PLAIN(weft_rdma_init_qp_attr, id, attr, mask);
}

WEFT_PUBLIC int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *group, void *context)
{
	return COMPLETED(weft_rdma_join_multicast, id, group, false, (uintptr_t)context);
}

WEFT_PUBLIC int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *attr, void *context)
{
	const uint32_t required = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
	if (attr && attr->comp_mask > required)
		return weft_as_minus_one(EOPNOTSUPP);
	if (!attr || attr->comp_mask != required || attr->join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER)
		return misuse(__func__, "the attributes need an address, and the flag of a full member or of one that only sends");
	bool send_only = attr->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
	return COMPLETED(weft_rdma_join_multicast, id, attr->addr, send_only, (uintptr_t)context);
}

WEFT_PUBLIC int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *group)
{
	return PLAIN(weft_rdma_leave_multicast, id, group);
}
