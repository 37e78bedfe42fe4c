/* An MPI solver as the manual describes it. Each rank prints where it runs, and notes that in
 * its working folder too if it has an argument. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include "exarl.h"

static int shared(int value) {
    MPI_Bcast(&value, 1, MPI_INT, 0, MPI_COMM_WORLD);
    return value;
}

int main(int count, char **words) {
    const char *node = getenv("SLURMD_NODENAME");
    char place[4096], name[256];
    cpu_set_t cpus;
    int rank, ranks, end;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    sched_getaffinity(0, sizeof cpus, &cpus);
    gethostname(name, sizeof name);
    end = sprintf(place, "rank %d of %d on %s, CPUs", rank, ranks, node ? node : name);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) end += sprintf(place + end, " %d", cpu);
    puts(place);
    if (count > 1) {
        sprintf(name, "rank%d", rank);
        FILE *note = fopen(name, "a");
        fprintf(note, "%s: %s\n", words[1], place);
        fclose(note);
    }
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
