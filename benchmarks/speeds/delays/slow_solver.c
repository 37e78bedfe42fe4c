/* For slow_solver.py: a mass on a spring, whose step keeps a core busy for 100 ms.
   The time at the end of each step is added to the file that the argument names. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <time.h>

#include "exarl.h"

static double seconds(clockid_t which) {
    struct timespec now;
    clock_gettime(which, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int count, char **words) {
    FILE *times = count > 1 ? fopen(words[1], "a") : NULL;
    if (!times) return 1;
    exarl_open(1, 1, -1, 1);
    for (int episode = 0; exarl_next_episode(NULL); episode++) {
        double place = episode % 2 ? 1 : -1, speed = 0, force;
        for (int step = 0;; step++) {
            const int status = step < 50 ? EXARL_RUNNING : EXARL_TRUNCATED;
            if (!exarl_exchange(&place, -place * place, status, &force)) break;
            const double until = seconds(CLOCK_PROCESS_CPUTIME_ID) + 0.1;
            while (seconds(CLOCK_PROCESS_CPUTIME_ID) < until) continue;
            speed += 0.2 * (force - place);
            place += 0.2 * speed;
            fprintf(times, "%.6f\n", seconds(CLOCK_MONOTONIC));
            fflush(times);
        }
    }
}
