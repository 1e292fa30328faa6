// Devices, their attributes, and asynchronous events.

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "ibverbs.h"

#undef ibv_get_device_list
#undef ibv_query_port

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = NULL;
	int found = 0, error = WEFT_START_CALL(weft_ibv_get_device_list, &list, &found);

	if (count)
		*count = found;
	return WEFT_AS_POINTER(error, list);
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	__be64 guid = 0;

	weft_as_errno(WEFT_START_CALL(weft_ibv_get_device_guid, device, &guid));
	return guid;
}

// An index is the kernel's, and UCX would ask the kernel about the device that has it.
int ibv_get_device_index(struct ibv_device *device)
{
	(void)device;
	return -1;
}

// The caller's structure is of its own release of the headers, shorter or longer than ours.
static void copy_sized(void *to, size_t to_size, const void *from, size_t from_size)
{
	memset(to, 0, to_size);
	memcpy(to, from, MIN(to_size, from_size));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_query_device, context, attr));
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	struct ibv_device_attr_ex all = {0};
	int error = ibv_query_device(context, &all.orig_attr);

	(void)input;
	all.device_cap_flags_ex = all.orig_attr.device_cap_flags;
	all.phys_port_cnt_ex = all.orig_attr.phys_port_cnt;
	copy_sized(attr, size, &all, sizeof all);
	return error;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
	struct ibv_port_attr all = {0};
	int error = WEFT_CALL(weft_ibv_query_port, context, port, &all);

	copy_sized(attr, size, &all, sizeof all);
	return weft_as_errno(error);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port(context, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t size)
{
	return weft_as_errno(flags || size < sizeof *entry ? EINVAL : WEFT_CALL(weft_ibv_query_gid, context, port, index, entry));
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags, size_t size)
{
	size_t count = 0;
	int error = flags || size < sizeof *entries ? EINVAL : WEFT_CALL(weft_ibv_query_gid_table, context, entries, room, size, &count);

	return weft_as_errno(error) ? -error : (ssize_t)count;
}

// To the older calls, an empty entry is one of zeros.
static int query_gid_or_zeros(struct ibv_context *context, uint8_t port, unsigned index, struct ibv_gid_entry *entry)
{
	*entry = (struct ibv_gid_entry){0};
	int error = WEFT_CALL(weft_ibv_query_gid, context, port, index, entry);

	return weft_as_errno(error == ENODATA ? 0 : error);
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry;

	if (query_gid_or_zeros(context, port, index, &entry))
		return -1;
	*gid = entry.gid;
	return 0;
}

// This is private to rdma-core, but its tools and others call it. Its 0 is InfiniBand or RoCE v1.
WEFT_PUBLIC int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, unsigned *type)
{
	struct ibv_gid_entry entry;

	if (query_gid_or_zeros(context, port, index, &entry))
		return -1;
	*type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	return weft_as_minus_one(WEFT_CALL(weft_ibv_query_pkey, context, port, index, pkey));
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	int index = -1;

	weft_as_errno(WEFT_CALL(weft_ibv_get_pkey_index, context, port, pkey, &index));
	return index;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct weft_context *opened = NULL;

	if (weft_as_errno(WEFT_START_CALL(weft_ibv_open_device, device, &opened)))
		return NULL;
	// The inline functions of verbs.h answer EOPNOTSUPP for the operations that stay NULL.
	struct verbs_context *verbs = &opened->verbs;
	verbs->sz = sizeof *verbs;
	verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	verbs->context.ops._compat_query_device = ibv_query_device;
	verbs->context.ops._compat_query_port = ibv_query_port;
	verbs->query_device_ex = query_device_ex;
	verbs->query_port = query_port;
	add_memory_operations(verbs);
	add_cq_operations(verbs);
	add_qp_operations(verbs);
	return &verbs->context;
}

int ibv_close_device(struct ibv_context *context)
{
	return weft_as_minus_one(WEFT_CALL(weft_ibv_close_device, context));
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	return weft_as_minus_one(AWAIT_EVENT(weft_ibv_get_async_event, context, context->async_fd, event));
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	WEFT_CALL(weft_ibv_ack_async_event, event);
}

WEFT_PUBLIC const char *ibv_get_sysfs_path(void)
{
	const char *root = getenv("WEFT_SYSFS");

	return root && *root ? root : "/sys";
}

// It returns the length of the text, less its last newline.
WEFT_PUBLIC int ibv_read_sysfs_file(const char *directory, const char *file, char *text, size_t size)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof path, "%s/%s", directory, file) >= PATH_MAX)
		return weft_as_minus_one(ENAMETOOLONG);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;
	ssize_t length = read(fd, text, size);
	close(fd);
	if (length > 0 && text[length - 1] == '\n')
		length--;
	if (length < 0 || (size_t)length == size)
		return -1;
	text[length] = '\0';
	return length;
}
