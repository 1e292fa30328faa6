//go:build interop

// Package verbsagent lets one test drive queue pairs on several hosts.
//
// An agent has one queue pair and one registered region. For Weft it is the test
// binary run again on a [lab.Host], and for the kernel's siw it is testdata/agent.c.
// Both answer the same requests, so a test is written once and run in each
// direction. TestMain calls [Main] first; tests call [StartWeft] and [StartSiw].
//
// A request is a line of words. Its answer is a line that starts with "ok" or
// "error". Numbers are decimal, with libibverbs' values for states and statuses.
// PRIVATE is "x" and hexadecimal digits, and OP and CAUSE are in double quotes.
//
//	region                               ok ADDR RKEY
//	store, then the region's bytes       ok
//	load                                 ok, then the region's bytes
//	listen IP PORT                       ok
//	next                                 ok PRIVATE
//	accept IRD ORD PRIVATE               ok
//	reject PRIVATE                       ok
//	dial IRD ORD PRIVATE IP PORT         ok accepted|rejected|refused PRIVATE
//	query                                ok STATE IRD ORD
//	disconnect                           ok
//	end                                  ok ORDERLY CAUSE
//	receive OFFSET LEN                   ok
//	post OFFSET LEN ADDR RKEY COUNT OP   ok
//	poll                                 ok STATUS LEN CAUSE
//
// Only Weft's agent has these:
//
//	rnr-naks                             ok COUNT
//	datagram GROUP                       ok GID QPN
//	aim GID QPN                          ok
package verbsagent
