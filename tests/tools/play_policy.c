/* Reads steps of: whether an episode starts, the reward, the observation and the mask. */
#include <stdio.h>

#include "policy.h"

int main(void) {
    policy_state state;
    static policy_observation_type observation[POLICY_OBSERVATIONS];
    policy_action_type action[POLICY_ACTIONS] = {0};
    float reward;
    double value;
    unsigned char mask[POLICY_CHOICES + 1] = {0};
    int starts, has_mask;
    policy_seed(&state, 1);
    while (scanf("%d %d %f", &starts, &has_mask, &reward) == 3) {
        for (int i = 0; i != POLICY_OBSERVATIONS; i++) {
            if (scanf("%lf", &value) != 1) return 1;
            observation[i] = (policy_observation_type)value;
        }
        for (int i = 0; has_mask && i != POLICY_CHOICES; i++)
            if (scanf("%hhu", mask + i) != 1) return 1;
        if (starts) policy_reset(&state);
        printf("%d", policy_act(&state, observation, reward, has_mask ? mask : NULL, action));
        for (int i = 0; i != POLICY_ACTIONS; i++) printf(" %.17g", (double)action[i]);
        puts("");
    }
    return 0;
}
