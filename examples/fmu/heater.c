/* A water heater with dead time, as an FMU for co-simulation by FMI 2. build.py compiles it.
 *
 * Steam heats the water that flows through a heater. The water then runs through a long pipe to a
 * thermometer, so the dead time is the pipe's content divided by the flow. The flow is the load: it
 * jumps now and then, and is measured. The inlet's temperature drifts, and is not measured. Both
 * sensors are noisy. All chance comes from the parameter seed. Units are s, kg, kW and degrees C.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "fmi2Functions.h"

/* The value references of modelDescription.xml. */
enum { VALVE, OUTLET_READING, FLOW_READING, OUTLET, HEATER, POWER, PIPE_MASS, POSITION, REALS };
enum { PARCELS = 100 }; /* the pipe holds this many equal parcels of water */

static const double TICK = 0.25, HEAT_CAPACITY = 4.18, HEATER_MASS = 60, VALVE_LAG = 8;
static const double LEAST_FLOW = 1.1, MOST_FLOW = 1.9, FLOW_LAG = 5, TIME_BETWEEN_JUMPS = 100;
static const double INLET = 15, INLET_DRIFT = 2, INLET_MEMORY = 200, USUAL_OUTLET = 60;
static const double THERMOMETER_NOISE = 0.2, FLOWMETER_NOISE = 0.02;

typedef struct {
    double real[REALS], pipe[PARCELS], moved, flow, demand, drift;
    long ticks;
    int next_parcel, seed;
    uint64_t random;
} Plant;

static double uniform(Plant *p) {
    p->random = p->random * 6364136223846793005u + 1442695040888963407u;
    return ((double)(p->random >> 11) + 0.5) / 9007199254740992.0;
}

static double normal(Plant *p) {
    const double radius = sqrt(-2 * log(uniform(p)));
    return radius * cos(6.283185307179586 * uniform(p));
}

static double new_demand(Plant *p) { return LEAST_FLOW + (MOST_FLOW - LEAST_FLOW) * uniform(p); }

static double cooling(const Plant *p) { return p->flow * (p->real[HEATER] - INLET - p->drift); }

static void measure(Plant *p) {
    p->real[OUTLET] = p->pipe[p->next_parcel];
    p->real[OUTLET_READING] = p->real[OUTLET] + THERMOMETER_NOISE * normal(p);
    p->real[FLOW_READING] = p->flow + FLOWMETER_NOISE * normal(p);
}

/* The plant starts at rest, within 2 degrees of its usual temperature. */
static void start(Plant *p) {
    p->random = (uint64_t)p->seed * 0x9E3779B97F4A7C15u;
    p->flow = p->demand = new_demand(p);
    p->drift = INLET_DRIFT * normal(p);
    p->real[HEATER] = USUAL_OUTLET + 4 * (uniform(p) - 0.5);
    p->real[POSITION] = fmin(1, HEAT_CAPACITY * cooling(p) / p->real[POWER]);
    for (int i = 0; i < PARCELS; i++) p->pipe[i] = p->real[HEATER];
    measure(p);
}

static void tick(Plant *p) {
    if (uniform(p) < TICK / TIME_BETWEEN_JUMPS) p->demand = new_demand(p);
    p->flow += TICK / FLOW_LAG * (p->demand - p->flow);
    p->drift += -TICK / INLET_MEMORY * p->drift + INLET_DRIFT * sqrt(2 * TICK / INLET_MEMORY) * normal(p);
    p->real[POSITION] += TICK / VALVE_LAG * (fmin(1, fmax(0, p->real[VALVE])) - p->real[POSITION]);
    p->real[HEATER] += TICK / HEATER_MASS * (p->real[POWER] * p->real[POSITION] / HEAT_CAPACITY - cooling(p));
    for (p->moved += TICK * p->flow * PARCELS / p->real[PIPE_MASS]; p->moved >= 1; p->moved--) {
        p->pipe[p->next_parcel] = p->real[HEATER];
        p->next_parcel = (p->next_parcel + 1) % PARCELS;
    }
    measure(p);
}

/* The rest is the interface, which a modelling tool writes for you. */

fmi2Status fmi2Reset(fmi2Component c) {
    *(Plant *)c = (Plant){.real = {[VALVE] = 0.5, [POWER] = 600, [PIPE_MASS] = 30}, .seed = 1};
    return fmi2OK;
}

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *callbacks, fmi2Boolean visible, fmi2Boolean logs) {
    Plant *p = malloc(sizeof *p);
    if (p) fmi2Reset(p);
    return p;
}

fmi2Status fmi2ExitInitializationMode(fmi2Component c) {
    if (!(((Plant *)c)->real[PIPE_MASS] >= 0.1)) return fmi2Error;
    start(c);
    return fmi2OK;
}

fmi2Status fmi2DoStep(fmi2Component c, fmi2Real time, fmi2Real step, fmi2Boolean no_return) {
    for (Plant *p = c; p->ticks < lround((time + step) / TICK); p->ticks++) tick(p);
    return fmi2OK;
}

#define ACCESS(name, type, count, statement)                                                        \
    fmi2Status name(fmi2Component c, const fmi2ValueReference references[], size_t n, type values[]) { \
        Plant *p = c;                                                                               \
        for (size_t i = 0; i < n; i++) {                                                            \
            if (references[i] >= count) return fmi2Error;                                           \
            statement;                                                                              \
        }                                                                                           \
        return fmi2OK;                                                                              \
    }
ACCESS(fmi2GetReal, fmi2Real, REALS, values[i] = p->real[references[i]])
ACCESS(fmi2SetReal, const fmi2Real, REALS, p->real[references[i]] = values[i])
ACCESS(fmi2GetInteger, fmi2Integer, 1, values[i] = p->seed)
ACCESS(fmi2SetInteger, const fmi2Integer, 1, p->seed = values[i])

void fmi2FreeInstance(fmi2Component c) { free(c); }
const char *fmi2GetTypesPlatform(void) { return fmi2TypesPlatform; }
const char *fmi2GetVersion(void) { return fmi2Version; }
fmi2Status fmi2EnterInitializationMode(fmi2Component c) { return fmi2OK; }
fmi2Status fmi2Terminate(fmi2Component c) { return fmi2OK; }
fmi2Status fmi2CancelStep(fmi2Component c) { return fmi2Error; }

/* The standard requires these functions too, though this model has no use for them. */
#define RETURNS(status, name, ...) fmi2Status name(fmi2Component c, __VA_ARGS__) { return status; }
#define REFERENCES const fmi2ValueReference references[], size_t n
RETURNS(fmi2OK, fmi2SetDebugLogging, fmi2Boolean on, size_t n, const fmi2String categories[])
RETURNS(fmi2OK, fmi2SetupExperiment, fmi2Boolean has_tolerance, fmi2Real tolerance, fmi2Real from,
        fmi2Boolean has_end, fmi2Real end)
RETURNS(fmi2Error, fmi2GetBoolean, REFERENCES, fmi2Boolean values[])
RETURNS(fmi2Error, fmi2SetBoolean, REFERENCES, const fmi2Boolean values[])
RETURNS(fmi2Error, fmi2GetString, REFERENCES, fmi2String values[])
RETURNS(fmi2Error, fmi2SetString, REFERENCES, const fmi2String values[])
RETURNS(fmi2Error, fmi2GetFMUstate, fmi2FMUstate *state)
RETURNS(fmi2Error, fmi2SetFMUstate, fmi2FMUstate state)
RETURNS(fmi2Error, fmi2FreeFMUstate, fmi2FMUstate *state)
RETURNS(fmi2Error, fmi2SerializedFMUstateSize, fmi2FMUstate state, size_t *size)
RETURNS(fmi2Error, fmi2SerializeFMUstate, fmi2FMUstate state, fmi2Byte bytes[], size_t size)
RETURNS(fmi2Error, fmi2DeSerializeFMUstate, const fmi2Byte bytes[], size_t size, fmi2FMUstate *state)
RETURNS(fmi2Error, fmi2GetDirectionalDerivative, REFERENCES, const fmi2ValueReference known[], size_t m,
        const fmi2Real direction[], fmi2Real values[])
RETURNS(fmi2Error, fmi2SetRealInputDerivatives, REFERENCES, const fmi2Integer orders[], const fmi2Real values[])
RETURNS(fmi2Error, fmi2GetRealOutputDerivatives, REFERENCES, const fmi2Integer orders[], fmi2Real values[])
RETURNS(fmi2Discard, fmi2GetStatus, const fmi2StatusKind kind, fmi2Status *value)
RETURNS(fmi2Discard, fmi2GetRealStatus, const fmi2StatusKind kind, fmi2Real *value)
RETURNS(fmi2Discard, fmi2GetIntegerStatus, const fmi2StatusKind kind, fmi2Integer *value)
RETURNS(fmi2Discard, fmi2GetBooleanStatus, const fmi2StatusKind kind, fmi2Boolean *value)
RETURNS(fmi2Discard, fmi2GetStringStatus, const fmi2StatusKind kind, fmi2String *value)
