/* Reads steps of a letter, the observation and an action. The letter is r for policy_reset, a for
 * policy_applied and s for policy_act, whose status and action it prints. */
#include <stdio.h>

#include "policy.h"

int main(void) {
    policy_state state = {0};
    policy_observation_type observation[POLICY_OBSERVATIONS];
    policy_action_type action[POLICY_ACTIONS];
    double value;
    char call;
    while (scanf(" %c", &call) == 1) {
        for (int i = 0; i != POLICY_OBSERVATIONS + POLICY_ACTIONS; i++) {
            if (scanf("%lf", &value) != 1) return 1;
            if (i < POLICY_OBSERVATIONS) observation[i] = (policy_observation_type)value;
            else action[i - POLICY_OBSERVATIONS] = (policy_action_type)value;
        }
        if (call == 'r') policy_reset(&state);
        if (call == 'a' && policy_applied(&state, action) != POLICY_OK) return 2;
        if (call != 's') continue;
        printf("%d", policy_act(&state, observation, 0, NULL, action));
        for (int i = 0; i != POLICY_ACTIONS; i++) printf(" %.17g", (double)action[i]);
        puts("");
    }
    return 0;
}
