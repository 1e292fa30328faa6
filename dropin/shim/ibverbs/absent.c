// What weft0 lacks. The names must exist, or programs and vendors' libraries would not
// load. This file includes no verbs.h, so that one function can stand for many.

#include "../shim.h"

static int fail(void)
{
	return weft_as_errno(EOPNOTSUPP);
}

static int fail_with_minus_one(void)
{
	return weft_as_minus_one(EOPNOTSUPP);
}

static void *fail_with_null(void)
{
	return WEFT_AS_POINTER(EOPNOTSUPP, NULL);
}

static void ignore(void)
{
}

static const char *no_name(void)
{
	return "unknown";
}

#define FAILS(name) WEFT_PUBLIC int name(void) __attribute__((alias("fail")));
#define MINUS_ONE(name) WEFT_PUBLIC int name(void) __attribute__((alias("fail_with_minus_one")));
#define NO_OBJECT(name) WEFT_PUBLIC void *name(void) __attribute__((alias("fail_with_null")));
#define IGNORED(name) WEFT_PUBLIC void name(void) __attribute__((alias("ignore")));

NO_OBJECT(ibv_alloc_dmah) NO_OBJECT(ibv_create_comp_cntr) NO_OBJECT(ibv_import_device)
NO_OBJECT(ibv_import_dm) NO_OBJECT(ibv_import_mr) NO_OBJECT(ibv_import_pd)
NO_OBJECT(ibv_reg_dmabuf_mr) NO_OBJECT(ibv_reg_mr_ex)
MINUS_ONE(ibv_dm_export_dmabuf_fd) MINUS_ONE(ibv_export_buf_dmabuf_fd)
FAILS(_ibv_query_comp_cntr_caps) FAILS(ibv_copy_ah_attr_from_kern) FAILS(ibv_copy_path_rec_from_kern)
FAILS(ibv_copy_path_rec_to_kern) FAILS(ibv_copy_qp_attr_from_kern) FAILS(ibv_dealloc_dmah)
FAILS(ibv_destroy_comp_cntr) FAILS(ibv_inc_comp_cntr) FAILS(ibv_inc_err_comp_cntr)
FAILS(ibv_qp_attach_comp_cntr) FAILS(ibv_query_ece) FAILS(ibv_query_port_speed) FAILS(ibv_read_comp_cntr)
FAILS(ibv_read_err_comp_cntr) FAILS(ibv_resolve_eth_l2_from_gid) FAILS(ibv_set_comp_cntr) FAILS(ibv_set_ece)
FAILS(ibv_set_err_comp_cntr) FAILS(ibv_unimport_dm) FAILS(ibv_unimport_mr) FAILS(ibv_unimport_pd)

// The rest is private to rdma-core, for its drivers. They register as they load, and are given no device.

WEFT_PUBLIC bool verbs_allow_disassociate_destroy;
WEFT_PUBLIC const char *ibv_wr_opcode_str(void) __attribute__((alias("no_name")));

#define REGISTER(tens, units) IGNORED(verbs_register_driver_##tens##units)
#define DECADE(t) REGISTER(t, 0) REGISTER(t, 1) REGISTER(t, 2) REGISTER(t, 3) REGISTER(t, 4) \
	REGISTER(t, 5) REGISTER(t, 6) REGISTER(t, 7) REGISTER(t, 8) REGISTER(t, 9)
DECADE(1) DECADE(2) DECADE(3) DECADE(4) DECADE(5) DECADE(6) DECADE(7) DECADE(8) DECADE(9)

IGNORED(__verbs_log)
NO_OBJECT(_verbs_init_and_alloc_context) NO_OBJECT(ibv_dmabuf_heap_alloc) NO_OBJECT(ibv_dmabuf_heap_cc_shared_init)
NO_OBJECT(verbs_open_device)
FAILS(__ioctl_final_num_attrs) FAILS(execute_ioctl) FAILS(ibv_cmd_advise_mr) FAILS(ibv_cmd_alloc_dm)
FAILS(ibv_cmd_alloc_dmah) FAILS(ibv_cmd_alloc_mw) FAILS(ibv_cmd_alloc_pd) FAILS(ibv_cmd_attach_mcast)
FAILS(ibv_cmd_close_xrcd) FAILS(ibv_cmd_create_ah) FAILS(ibv_cmd_create_comp_cntr) FAILS(ibv_cmd_create_counters)
FAILS(ibv_cmd_create_cq) FAILS(ibv_cmd_create_cq_ex) FAILS(ibv_cmd_create_cq_ex2) FAILS(ibv_cmd_create_flow)
FAILS(ibv_cmd_create_flow_action_esp) FAILS(ibv_cmd_create_qp) FAILS(ibv_cmd_create_qp_ex)
FAILS(ibv_cmd_create_qp_ex2) FAILS(ibv_cmd_create_rwq_ind_table) FAILS(ibv_cmd_create_srq)
FAILS(ibv_cmd_create_srq_ex) FAILS(ibv_cmd_create_wq) FAILS(ibv_cmd_dealloc_mw) FAILS(ibv_cmd_dealloc_pd)
FAILS(ibv_cmd_dereg_mr) FAILS(ibv_cmd_destroy_ah) FAILS(ibv_cmd_destroy_comp_cntr) FAILS(ibv_cmd_destroy_counters)
FAILS(ibv_cmd_destroy_cq) FAILS(ibv_cmd_destroy_flow) FAILS(ibv_cmd_destroy_flow_action) FAILS(ibv_cmd_destroy_qp)
FAILS(ibv_cmd_destroy_rwq_ind_table) FAILS(ibv_cmd_destroy_srq) FAILS(ibv_cmd_destroy_wq)
FAILS(ibv_cmd_detach_mcast) FAILS(ibv_cmd_export_dmabuf_fd) FAILS(ibv_cmd_free_dm) FAILS(ibv_cmd_free_dmah)
FAILS(ibv_cmd_get_context) FAILS(ibv_cmd_inc_comp_cntr) FAILS(ibv_cmd_inc_err_comp_cntr) FAILS(ibv_cmd_modify_cq)
FAILS(ibv_cmd_modify_flow_action_esp) FAILS(ibv_cmd_modify_qp) FAILS(ibv_cmd_modify_qp_ex) FAILS(ibv_cmd_modify_srq)
FAILS(ibv_cmd_modify_wq) FAILS(ibv_cmd_open_qp) FAILS(ibv_cmd_open_xrcd) FAILS(ibv_cmd_poll_cq)
FAILS(ibv_cmd_post_recv) FAILS(ibv_cmd_post_send) FAILS(ibv_cmd_post_srq_recv) FAILS(ibv_cmd_qp_attach_comp_cntr)
FAILS(ibv_cmd_query_comp_cntr_caps) FAILS(ibv_cmd_query_context) FAILS(ibv_cmd_query_device_any)
FAILS(ibv_cmd_query_mr) FAILS(ibv_cmd_query_port) FAILS(ibv_cmd_query_port_speed) FAILS(ibv_cmd_query_qp)
FAILS(ibv_cmd_query_srq) FAILS(ibv_cmd_read_comp_cntr) FAILS(ibv_cmd_read_counters)
FAILS(ibv_cmd_read_err_comp_cntr) FAILS(ibv_cmd_reg_dm_mr) FAILS(ibv_cmd_reg_dmabuf_mr) FAILS(ibv_cmd_reg_mr)
FAILS(ibv_cmd_reg_mr_ex) FAILS(ibv_cmd_req_notify_cq) FAILS(ibv_cmd_rereg_mr) FAILS(ibv_cmd_resize_cq)
FAILS(ibv_cmd_set_comp_cntr) FAILS(ibv_cmd_set_err_comp_cntr) FAILS(ibv_dmabuf_heap_destroy)
FAILS(ibv_dmabuf_heap_free) FAILS(ibv_read_ibdev_sysfs_file) FAILS(verbs_init_cq) FAILS(verbs_set_ops)
FAILS(verbs_uninit_context)
