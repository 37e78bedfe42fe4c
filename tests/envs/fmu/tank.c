/* A tank whose level rises by u / area, for both interfaces of FMI 2. It is as ill-behaved as an FMU can be: its
 * state is global, it aborts at a second instance or a reset, and from fault_time on it fails as `fault` says.
 * conftest.py adds the functions that are missing here. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fmi2Functions.h"

enum { U, LEVEL, RATE, TICKS, REWARD, AREA, FAULT_TIME, TARGET, TIME };
enum { FAULT, WORKER, WAS_MARKED };
enum { NONE, SEGFAULT, ABORT, EXIT, HANG, NOT_A_NUMBER, ERROR, DISCARD, TERMINATE, CRASH_AT_THE_END };
static double real[TIME + 1] = {[AREA] = 1, [FAULT_TIME] = 2};
static int integer[3], instances;
static const fmi2CallbackFunctions *callbacks;

static int has(int fault) { return integer[FAULT] == fault && real[TIME] >= real[FAULT_TIME]; }

static fmi2Status fail(void) {
    if (!has(integer[FAULT]) || has(NONE) || has(CRASH_AT_THE_END)) return fmi2OK;
    printf("printed at %g\n", real[FAULT_TIME]);
    callbacks->logger(NULL, "tank", fmi2Error, "", "logged %d \xb0", 42); /* Latin-1 */
    if (has(SEGFAULT)) raise(SIGSEGV);
    if (has(ABORT)) abort();
    if (has(EXIT)) exit(0);
    while (has(HANG)) pause();
    if (has(NOT_A_NUMBER)) real[LEVEL] = NAN;
    return has(ERROR) ? fmi2Error : has(DISCARD) ? fmi2Discard : fmi2OK;
}

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *given, fmi2Boolean visible, fmi2Boolean logs) {
    if (instances++) abort();
    callbacks = given;
    integer[WORKER] = getppid();
    integer[WAS_MARKED] = access("mark", F_OK) == 0;
    fclose(fopen("mark", "w"));
    return real;
}

fmi2Status fmi2Reset(fmi2Component c) { abort(); }
fmi2Status fmi2Terminate(fmi2Component c) { return has(CRASH_AT_THE_END) ? raise(SIGSEGV) : 0; }

fmi2Status fmi2GetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, fmi2Real values[]) {
    real[RATE] = real[U] / real[AREA];
    real[REWARD] = 10 * real[LEVEL];
    while (n--) values[n] = real[r[n]];
    return fmi2OK;
}

fmi2Status fmi2SetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, const fmi2Real values[]) {
    while (n--) real[r[n]] = values[n];
    return fmi2OK;
}

fmi2Status fmi2GetInteger(fmi2Component c, const fmi2ValueReference r[], size_t n, fmi2Integer values[]) {
    while (n--) values[n] = integer[r[n]];
    return fmi2OK;
}

fmi2Status fmi2SetInteger(fmi2Component c, const fmi2ValueReference r[], size_t n, const fmi2Integer values[]) {
    while (n--) integer[r[n]] = values[n];
    return fmi2OK;
}

fmi2Status fmi2DoStep(fmi2Component c, fmi2Real time, fmi2Real step, fmi2Boolean no_return) {
    real[LEVEL] += step * real[U] / real[AREA];
    real[TIME] = time + step;
    return has(TERMINATE) ? fmi2Discard : fail();
}

fmi2Status fmi2GetBooleanStatus(fmi2Component c, const fmi2StatusKind kind, fmi2Boolean *value) {
    *value = has(TERMINATE);
    return fmi2OK;
}

/* In model exchange, a time event every 0.4 adds 1 to the level. */
fmi2Status fmi2NewDiscreteStates(fmi2Component c, fmi2EventInfo *info) {
    if (fabs(real[TIME] - 0.4 * (real[TICKS] + 1)) < 1e-9) real[TICKS]++, real[LEVEL]++;
    *info = (fmi2EventInfo){.terminateSimulation = has(TERMINATE), .nextEventTimeDefined = 1};
    info->nextEventTime = 0.4 * (real[TICKS] + 1);
    return fmi2OK;
}

fmi2Status fmi2GetDerivatives(fmi2Component c, fmi2Real rates[], size_t n) {
    rates[0] = real[U] / real[AREA];
    return fail();
}

fmi2Status fmi2SetTime(fmi2Component c, fmi2Real time) { return real[TIME] = time, fmi2OK; }
fmi2Status fmi2GetContinuousStates(fmi2Component c, fmi2Real x[], size_t n) { return x[0] = real[LEVEL], fmi2OK; }
fmi2Status fmi2SetContinuousStates(fmi2Component c, const fmi2Real x[], size_t n) { return real[LEVEL] = x[0], fmi2OK; }
fmi2Status fmi2GetNominalsOfContinuousStates(fmi2Component c, fmi2Real x[], size_t n) { return x[0] = 1, fmi2OK; }
