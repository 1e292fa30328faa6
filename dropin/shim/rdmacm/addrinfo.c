// Names and services, by libc's resolver.
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "rdmacm.h"

#ifndef RAI_SA
#define RAI_SA 0x10
#endif

static bool copy_addr(struct sockaddr **to, socklen_t *to_length, const struct sockaddr *from, socklen_t length)
{
	if (*to || !from || !length)
		return true;
	if (!(*to = malloc(length)))
		return false;
	memcpy(*to, from, *to_length = length);
	return true;
}

// look_up fills in the first address that the name has. It returns what getaddrinfo does.
static int look_up(const char *node, const char *service, struct rdma_addrinfo *info)
{
	bool passive = info->ai_flags & RAI_PASSIVE;
	bool datagrams = info->ai_qp_type == IBV_QPT_UD || info->ai_port_space == RDMA_PS_UDP || info->ai_port_space == RDMA_PS_IPOIB;
	struct addrinfo *found, wanted = {
		.ai_flags = (passive ? AI_PASSIVE : 0) | (info->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
		.ai_family = info->ai_family,
		.ai_socktype = datagrams ? SOCK_DGRAM : SOCK_STREAM,
	};
	int result = getaddrinfo(node, service, &wanted, &found);
	if (result)
		return result;
	info->ai_flags &= RAI_PASSIVE;
	info->ai_family = found->ai_family;
	info->ai_qp_type = info->ai_qp_type ?: datagrams ? IBV_QPT_UD : IBV_QPT_RC;
	info->ai_port_space = info->ai_port_space ?: datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
	bool copied = passive ? copy_addr(&info->ai_src_addr, &info->ai_src_len, found->ai_addr, found->ai_addrlen) :
				copy_addr(&info->ai_dst_addr, &info->ai_dst_len, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return copied ? 0 : EAI_MEMORY;
}

WEFT_PUBLIC int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints, struct rdma_addrinfo **out)
{
	if (!out || (!node && !service && !hints))
		return misuse(__func__, "it needs a node, a service or hints, and a place for the result");
	const struct rdma_addrinfo given = hints ? *hints : (struct rdma_addrinfo){0};
	if (given.ai_flags & RAI_SA || given.ai_family == AF_IB)
		return weft_as_minus_one(EOPNOTSUPP);
	struct rdma_addrinfo *info = malloc(sizeof *info);
	if (!info)
		return EAI_MEMORY;
	*info = (struct rdma_addrinfo){
		.ai_flags = given.ai_flags, .ai_family = given.ai_family, .ai_qp_type = given.ai_qp_type, .ai_port_space = given.ai_port_space,
	};
	int result;
	if (node || service)
		result = look_up(node, service, info);
	else
		result = copy_addr(&info->ai_dst_addr, &info->ai_dst_len, given.ai_dst_addr, given.ai_dst_len) ? 0 : EAI_MEMORY;
	if (!result && !copy_addr(&info->ai_src_addr, &info->ai_src_len, given.ai_src_addr, given.ai_src_len))
		result = EAI_MEMORY;
	if (result)
		rdma_freeaddrinfo(info);
	else
		*out = info;
	return result;
}

// Programs build lists of their own for this, so it frees fields that the above leaves empty.
WEFT_PUBLIC void rdma_freeaddrinfo(struct rdma_addrinfo *info)
{
	for (struct rdma_addrinfo *next; info; info = next) {
		next = info->ai_next;
		free(info->ai_src_addr);
		free(info->ai_dst_addr);
		free(info->ai_src_canonname);
		free(info->ai_dst_canonname);
		free(info->ai_route);
		free(info->ai_connect);
		free(info);
	}
}

WEFT_PUBLIC int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service, const struct rdma_addrinfo *hints)
{
	if (!id)
		return misuse(__func__, "the identifier is NULL");
	if (id_of(id)->addrinfo)
		return weft_as_minus_one(EBUSY);
	int result = rdma_getaddrinfo(node, service, hints, &id_of(id)->addrinfo);
	if (result)
		return result == -1 ? -1 : weft_as_minus_one(ENOENT);
	return COMPLETED(weft_rdma_write_cm_event, id, WEFT_CM_EVENT_ADDRINFO_RESOLVED, 0, 0);
}

WEFT_PUBLIC int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **out)
{
	if (!id || !out)
		return misuse(__func__, "the identifier or the place for the result is NULL");
	*out = id_of(id)->addrinfo;
	id_of(id)->addrinfo = NULL;
	return weft_as_minus_one(*out ? 0 : ENOENT);
}
