// What MPI programs do beyond NetPIPE and hpcc. Any wrong result aborts the job.

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 1 << 17, ROUNDS = 20, THREADS = 3 };

static int rank, ranks, left, right;

static void want(int holds, const char *what)
{
	if (!holds) {
		fprintf(stderr, "rank %d: wrong result of %s\n", rank, what);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static long *numbered(int seed)
{
	long *words = malloc(WORDS * sizeof *words);

	for (long i = 0; i < WORDS; i++)
		words[i] = (long)seed * WORDS + i;
	return words;
}

static void want_numbered(const long *words, int seed, const char *what)
{
	long *model = numbered(seed);

	want(memcmp(words, model, WORDS * sizeof *words) == 0, what);
	free(model);
}

// The buffers are freed each time, so the library's cache of registrations has to follow.
static void *pass_round(void *thread)
{
	int tag = (int)(long)thread;

	for (int round = 0; round < ROUNDS; round++) {
		long *out = numbered(rank + round + tag), *in = numbered(-1);

		MPI_Sendrecv(out, WORDS, MPI_LONG, right, tag, in, WORDS, MPI_LONG, left, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		want_numbered(in, left + round + tag, "MPI_Sendrecv");
		free(out);
		free(in);
	}
	return NULL;
}

static void threads(void)
{
	pthread_t all[THREADS];

	for (long i = 0; i < THREADS; i++)
		pthread_create(&all[i], NULL, pass_round, (void *)i);
	for (int i = 0; i < THREADS; i++)
		pthread_join(all[i], NULL);
}

static void one_sided(void)
{
	long *exposed = numbered(-1), *mine = numbered(rank), *fetched = numbered(-1), one = 1, old;
	MPI_Win window;

	MPI_Win_create(exposed, WORDS * sizeof *exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	MPI_Put(mine, WORDS, MPI_LONG, right, 0, WORDS, MPI_LONG, window);
	MPI_Win_fence(0, window);
	want_numbered(exposed, left, "MPI_Put");
	MPI_Get(fetched, WORDS, MPI_LONG, right, 0, WORDS, MPI_LONG, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	want_numbered(fetched, rank, "MPI_Get");

	for (int round = 0; round < ROUNDS; round++) {
		MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
		MPI_Fetch_and_op(&one, &old, MPI_LONG, 1, 0, MPI_SUM, window);
		MPI_Win_unlock(1, window);
	}
	MPI_Win_free(&window);
	want(rank != 1 || exposed[0] == (long)ranks * ROUNDS, "MPI_Fetch_and_op");
}

int main(int argc, char **argv)
{
	const char *feature = argc == 2 ? argv[1] : "";
	int level = strcmp(feature, "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;

	MPI_Init_thread(&argc, &argv, level, &given);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	left = (rank + ranks - 1) % ranks;
	right = (rank + 1) % ranks;
	want(given >= level, "MPI_Init_thread");
	pass_round(NULL);
	if (level == MPI_THREAD_MULTIPLE) {
		threads();
	} else if (strcmp(feature, "one-sided") == 0) {
		one_sided();
	} else {
		want(strcmp(feature, "subprocess") == 0 && system("true") == 0, "system");
		pass_round(NULL);
	}
	return MPI_Finalize();
}
