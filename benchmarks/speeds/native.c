/* The other end of native.py: a solver that does no work, a bare echo, or a loop around a policy. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#ifdef POLICY
#include "policy.h"
int main(void) {
    enum { STEPS = 20000 };
    policy_state state = {0};
    float observation[POLICY_OBSERVATIONS] = {0}, action[POLICY_ACTIONS];
    const clock_t started = clock();
    for (int step = 0; step < STEPS; step++) {
        observation[0] = (float)(step % 7) - 3;
        const int status = policy_act(&state, observation, 0, NULL, action);
        if (status != POLICY_OK && status != POLICY_UNFAMILIAR) return 1;
    }
    printf("%g\n", (double)(clock() - started) / CLOCKS_PER_SEC / STEPS);
}
#else
#include "exarl.h"
int main(int count, char **words) {
    double observation[8] = {0}, action[2];
    if (count > 1 && words[1]) {
        char asked[4 + sizeof action], answer[16 + 8 + sizeof observation] = {0};
        while (read(0, asked, sizeof asked) > 0 && write(1, answer, sizeof answer) > 0) continue;
        return 0;
    }
    exarl_open(8, 2, -1, 1);
    while (exarl_next_episode(NULL))
        while (exarl_exchange(observation, 0, EXARL_RUNNING, action)) observation[0] = action[0];
}
#endif
