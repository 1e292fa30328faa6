// Sends 1,000 messages from rank 0 to rank 1, and then one through a window.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	int rank, message = 0, exposed = 0;
	MPI_Win window;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int i = 1; i <= 1000; i++) {
		if (rank == 0)
			MPI_Send(&i, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(&message, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	}
	if (argc > 1) {
		MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
		MPI_Win_fence(0, window);
		if (rank == 1)
			MPI_Put(&message, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
		MPI_Win_fence(0, window);
		MPI_Win_free(&window);
		if (rank == 0 && exposed != 1000)
			MPI_Abort(MPI_COMM_WORLD, 1);
	}
	return MPI_Finalize();
}
