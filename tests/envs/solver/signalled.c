/* Shows its last action, while a timer interrupts it 5,000 times a second. */
#define _XOPEN_SOURCE 700
#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

static void ignore(int number) {
    (void)number;
}

void start_timer(void) {
    struct sigaction without_restart = {0};
    const struct itimerval often = {{0, 200}, {0, 200}};
    without_restart.sa_handler = ignore;
    sigaction(SIGALRM, &without_restart, NULL);
    setitimer(ITIMER_REAL, &often, NULL);
}

#ifndef TIMER_ONLY
#include "exarl.h"

enum { SIZE = 20000 }; /* more than a pipe holds */

int main(void) {
    static double values[SIZE];
    start_timer();
    exarl_open(SIZE, SIZE, 0, SIZE);
    while (exarl_next_episode(NULL))
        while (exarl_exchange(values, 0, EXARL_RUNNING, values)) exarl_info("steps", 1);
    puts("ended in good order");
    return 0;
}
#endif
