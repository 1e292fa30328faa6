// Open MPI's UCX PML ignores the choice of BTL, so weft run's default would overrule a user
// who asks for openib or tcp. That choice may be made long after weft run, as by mpirun --mca,
// so each process looks for it. internal/launch/defaults.go gives the two defaults.

#include <string.h>
#include <unistd.h>

#define DEFAULT_PML "OMPI_MCA_pml=^weft"
#define BTL_EXCLUSIONS "OMPI_MCA_btl=^" // as in the default, or the common ^openib: neither asks for a BTL

// It does not call setenv, since shells define their own, which is not ready before main.
__attribute__((constructor)) static void yield_to_chosen_btl(void)
{
	static char without_ucx[] = "OMPI_MCA_pml=^ucx";
	char **pml = NULL;

	for (char **entry = environ; entry && *entry; entry++) {
		if (strncmp(*entry, BTL_EXCLUSIONS, strlen(BTL_EXCLUSIONS)) == 0)
			return;
		if (strcmp(*entry, DEFAULT_PML) == 0)
			pml = entry;
	}
	if (pml)
		*pml = without_ucx;
}
