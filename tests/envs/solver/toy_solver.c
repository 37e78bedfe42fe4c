/* Shows (the seed's last digits, the step), and pays the sum of the actions. It ends after five
 * steps: by termination if the seed is even. Its argument names a fault, which comes at step 3. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "exarl.h"
#ifdef WITH_MPI
#include <mpi.h>
#endif

static const char *mode = "";

static int is(const char *name) {
    return !strcmp(mode, name);
}

static void misbehave(double *seen) {
    puts("the mesh is tangled");
    if (is("exit")) exit(3);
    if (is("killed")) raise(SIGKILL);
    if (is("nan")) seen[1] = NAN;
    if (is("size")) exarl_link_.observations = 1;
    if (is("half")) {
        exarl_begin_(4, 2, 0);
        exit(0);
    }
    if (is("turn")) exarl_next_episode(NULL);
    if (is("hang")) {
        signal(SIGTERM, SIG_IGN);
        if (!fork()) setsid();
        for (;;) pause();
    }
}

int main(int count, char **words) {
    const double low[2] = {-1, 0}, high[2] = {1, 10};
    unsigned long seed;
    int ranks = 1;
    if (count > 1) mode = words[1];
#ifdef WITH_MPI
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (rank) return MPI_Finalize();
#endif
    if (is("discrete")) exarl_open_discrete(2, 3);
    else exarl_open(2, 2, low, high);
    if (is("file")) fclose(fopen("state.dat", "w"));
    while (exarl_next_episode(&seed)) {
        double seen[2] = {(double)(seed % 1000), 0}, reward = 0, action[2] = {0, 0};
        int status = EXARL_RUNNING;
        while (exarl_exchange(seen, reward, status, action)) {
            reward = action[0] + action[1];
            if (++seen[1] == 5) status = seed % 2 ? EXARL_TRUNCATED : EXARL_TERMINATED;
            if (seen[1] == 3 && (count < 3 || seed % 4 == 0)) misbehave(seen);
            exarl_info("ranks", ranks);
            if (is("loud")) printf("%0100000d\n", 0);
        }
        if (is("once")) break;
    }
    if (is("slow_end")) sleep(3);
    if (is("file") || is("slow_end")) fclose(fopen("final.dat", "w"));
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return 0;
}
