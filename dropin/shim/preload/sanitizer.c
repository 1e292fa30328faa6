// AddressSanitizer refuses to start behind a preloaded library, for fear that it defines
// malloc. These do not. weft run says so in ASAN_OPTIONS too, but a test runner may replace that.

#include "../shim.h"

WEFT_PUBLIC const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}
