// AddressSanitizer refuses to start behind a preloaded library, for fear that it defines
// malloc. These do not. ASAN_OPTIONS is read after this, and adds to it.

#include "../shim.h"

WEFT_PUBLIC const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}
