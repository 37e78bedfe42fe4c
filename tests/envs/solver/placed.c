/* An MPI solver as the manual describes it. Each rank prints where it runs. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>

#include "exarl.h"

static int shared(int value) {
    MPI_Bcast(&value, 1, MPI_INT, 0, MPI_COMM_WORLD);
    return value;
}

int main(int count, char **words) {
    const char *node = getenv("SLURMD_NODENAME");
    cpu_set_t cpus;
    int rank, ranks;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    sched_getaffinity(0, sizeof cpus, &cpus);
    printf("rank %d of %d on %s, CPUs", rank, ranks, node ? node : "this node");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) printf(" %d", cpu);
    puts("");
    fflush(stdout);

    if (!rank) exarl_open(1, 1, -1, 1);
    while (shared(!rank && exarl_next_episode(NULL))) {
        double step = 0, action;
        int status = EXARL_RUNNING;
        while (shared(!rank && exarl_exchange(&step, 0, status, &action)))
            if (++step == 5) status = EXARL_TRUNCATED;
    }
    return MPI_Finalize();
}
