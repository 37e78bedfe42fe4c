/* The stirred-tank reactor of examples/reactor.py, as a program with its own loop.
 *
 * It can be built in three ways. docs/tutorial.md has the commands.
 *   With no flag, it runs its PI controller for one episode of each seed on its command line.
 *   With -DTRAIN, exarl_lite starts it and chooses the actions.
 *   With -DPOLICY, it runs an exported policy, and falls back on the PI controller.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUBSTEPS = 4, DELAY = 3, STEPS = 100 };
static const double SETPOINT = 350, CONCENTRATION = 0.5, COOLANT = 300, STEP = 0.04, TRIP = 10;

static double temperature, concentration, drift, in_pipe[DELAY], readings[2];
static int steps;

static double uniform(void) {
    return (rand() + 0.5) / (RAND_MAX + 1.0);
}

static double normal(void) {
    const double radius = sqrt(-2 * log(uniform()));
    return radius * cos(6.283185307179586 * uniform());
}

static void read_sensors(void) {
    readings[0] = temperature + 0.2 * normal();
    readings[1] = concentration + 0.01 * normal();
}

/* Sets the starting state of an episode. The seed decides all its random numbers. */
static void start(unsigned long seed) {
    srand((unsigned)seed);
    temperature = SETPOINT + 4 * uniform() - 2;
    concentration = CONCENTRATION;
    drift = steps = 0;
    for (int i = 0; i < DELAY; i++) in_pipe[i] = COOLANT;
    read_sensors();
}

/* Whether the temperature is so far from its set point that the reactor is shut down. */
static int tripped(void) {
    return fabs(temperature - SETPOINT) > TRIP;
}

/* Asks for this coolant temperature, advances by one step, and returns that step's cost. */
static double advance(double wanted) {
    const double coolant = in_pipe[steps % DELAY];
    in_pipe[steps++ % DELAY] = wanted;
    drift = 0.95 * drift + 3 * sqrt(1 - 0.95 * 0.95) * normal();
    for (int i = 0; i < SUBSTEPS; i++) {
        const double reaction = 7.2e10 * exp(-8750 / temperature) * concentration;
        const double heat = SETPOINT + drift - temperature + 209.2 * reaction;
        temperature += STEP / SUBSTEPS * (heat + 2.092 * (coolant - temperature));
        concentration += STEP / SUBSTEPS * (1 - concentration - reaction);
    }
    read_sensors();
    if (tripped()) return 100;
    return pow((temperature - SETPOINT) / TRIP, 2) + 0.01 * pow((wanted - COOLANT) / 20, 2);
}

#if defined(TRAIN)
#include "exarl.h"
int main(void) {
    unsigned long seed;
    exarl_open(2, 1, COOLANT - 20, COOLANT + 20); /* 2 readings, 1 action, and its bounds */
    while (exarl_next_episode(&seed)) {
        double reward = 0, coolant;
        int status = EXARL_RUNNING;
        start(seed);
        while (exarl_exchange(readings, reward, status, &coolant)) {
            reward = -advance(coolant);
            status = tripped() ? EXARL_TERMINATED : steps == STEPS ? EXARL_TRUNCATED : EXARL_RUNNING;
            exarl_info("error_kelvin", fabs(temperature - SETPOINT));
        }
    }
}
#else

static double pi_control(void) {
    static double integral;
    const double error = readings[0] - SETPOINT;
    integral = (steps ? integral : 0) + STEP * error;
    const double push = 3.44 * error + 0.156 * integral + 84.1 * (readings[1] - CONCENTRATION);
    return COOLANT - fmax(-20, fmin(20, push));
}

#if defined(POLICY)
#include "policy.h"
static double control(double reward) {
    static policy_state state;  /* the policy's memory */
    static int wait;            /* the steps for which the PI controller stays in charge */
    static float coolant, bump; /* the last action, and what is left of the gap at the last switch */
    float seen[2] = {(float)readings[0], (float)readings[1]}, of_the_policy = 0;
    if (steps == 0) policy_reset(&state);
    const int waited = steps > 0 && wait > 0;
    const int status = policy_act(&state, seen, (float)reward, NULL, &of_the_policy);
    wait = status != POLICY_OK ? 10 : waited ? wait - 1 : 0;
    const float of_the_pi = (float)pi_control(), wanted = wait ? of_the_pi : of_the_policy;
    bump = steps == 0 ? 0 : (waited == (wait > 0) ? bump : coolant - wanted) / 2;
    coolant = (float)fmax(COOLANT - 20, fmin(COOLANT + 20, wanted + bump));
    return policy_applied(&state, &coolant) == POLICY_OK ? coolant : COOLANT;
}
#else
static double control(double reward) {
    (void)reward;
    return pi_control();
}
#endif

int main(int count, char **seeds) {
    for (int i = 1; i < count; i++) {
        double reward = 0, total = 0;
        start(strtoul(seeds[i], NULL, 10));
        while (!tripped() && steps < STEPS) total += reward = -advance(control(reward));
        printf("seed %s: return %.6f\n", seeds[i], total);
    }
}
#endif
