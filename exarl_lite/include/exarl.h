/* Lets a solver that keeps its own loop be trained by exarl_lite. C99 or C++; nothing to link.
 *
 *     exarl_open(observations, actions, low, high);
 *     while (exarl_next_episode(&seed)) {
 *         set the start; reward = 0; status = EXARL_RUNNING;
 *         while (exarl_exchange(observation, reward, status, action)) {
 *             advance; fill observation and reward; set status at the end;
 *         }
 *     }
 *
 * In an MPI program only the first rank makes these calls. The manual's page on solvers has the
 * rest, and the format of the messages, which go through two named pipes.
 */
#ifndef EXARL_H
#define EXARL_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXARL_RUNNING = 0, EXARL_TERMINATED = 1, EXARL_TRUNCATED = 2 };

struct exarl_link_ {
    FILE *in, *out;
    int32_t observations, actions;
    size_t held; /* bytes in `unsent`. A FILE's own buffer is lost if a signal interrupts it. */
    char unsent[4096];
};
#ifdef __GNUC__ /* one for the whole program; with other compilers, make all calls in one file */
extern struct exarl_link_ exarl_link_;
__attribute__((weak)) struct exarl_link_ exarl_link_ = {NULL, NULL, 0, 0, 0, {0}};
#else
static struct exarl_link_ exarl_link_;
#endif

static inline void exarl_fail_(const char *problem) {
    fprintf(stderr, "exarl: %s\n", problem);
    exit(EXIT_FAILURE);
}

/* Whether a read or write that stopped short did so for a signal, such as a profiler's. */
static inline int exarl_interrupted_(FILE *file) {
    const int interrupted = ferror(file) && errno == EINTR;
    clearerr(file);
    return interrupted;
}

/* These two transfer all the bytes, or return 0 if the trainer has gone. */
static inline int exarl_write_(const void *data, size_t bytes) {
    size_t done = 0;
    do done += fwrite((const char *)data + done, 1, bytes - done, exarl_link_.out);
    while (done < bytes && exarl_interrupted_(exarl_link_.out));
    return done == bytes;
}

static inline int exarl_read_(void *data, size_t bytes) {
    size_t done = 0;
    do done += fread((char *)data + done, 1, bytes - done, exarl_link_.in);
    while (done < bytes && exarl_interrupted_(exarl_link_.in));
    return done == bytes;
}

/* If the trainer has gone, the next read finds that out. */
static inline void exarl_flush_(void) {
    exarl_write_(exarl_link_.unsent, exarl_link_.held);
    exarl_link_.held = 0;
}

static inline void exarl_send_(const void *data, size_t bytes) {
    if (!exarl_link_.out) exarl_fail_("call exarl_open first.");
    if (bytes <= sizeof exarl_link_.unsent - exarl_link_.held) {
        memcpy(exarl_link_.unsent + exarl_link_.held, data, bytes);
        exarl_link_.held += bytes;
        return;
    }
    exarl_flush_();
    if (!exarl_write_(data, bytes)) exarl_fail_("the trainer has gone.");
}

/* kind: 1 open, 2 open with discrete actions, 3 ready for an episode, 4 exchange, 5 info */
static inline void exarl_begin_(int32_t kind, int32_t first, int32_t second) {
    const int32_t header[4] = {0x31525845, kind, first, second};
    exarl_send_(header, sizeof header);
}

/* Flushes the solver's output to its log, and returns the trainer's answer. 0 means stop. */
static inline int32_t exarl_answer_(void) {
    int32_t answer;
    fflush(stdout);
    exarl_flush_();
    return exarl_read_(&answer, sizeof answer) ? answer : 0;
}

static inline void exarl_connect_(int observations, int actions) {
    const char *in = getenv("EXARL_TO_SOLVER"), *out = getenv("EXARL_FROM_SOLVER");
    if (exarl_link_.out) exarl_fail_("exarl_open was called twice.");
    if (!in || !out) exarl_fail_("start this program through exarl_lite.Solver.");
    fflush(stdout);
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ); /* or a crash would lose the last lines of output */
    exarl_link_.in = fopen(in, "rb");
    exarl_link_.out = fopen(out, "wb");
    if (!exarl_link_.in || !exarl_link_.out)
        exarl_fail_("cannot open the pipes. To run on other nodes, give the Solver hosts, "
                    "and keep the rank that talks on the first of {host}.");
    setvbuf(exarl_link_.out, NULL, _IONBF, 0);
    atexit(exarl_flush_);
    exarl_link_.observations = observations;
    exarl_link_.actions = actions;
}

static inline void exarl_open_(int observations, int actions, const double *low,
                               const double *high, int stride) {
    int i;
    exarl_connect_(observations, actions);
    exarl_begin_(1, observations, actions);
    for (i = 0; i < actions; i++) exarl_send_(low + i * stride, sizeof *low);
    for (i = 0; i < actions; i++) exarl_send_(high + i * stride, sizeof *high);
    exarl_flush_();
}

static inline void exarl_open_alike_(int observations, int actions, double low, double high) {
    exarl_open_(observations, actions, &low, &high, 0);
}

/* Continuous actions. low and high are arrays with a bound for each action, or two numbers. */
static inline void exarl_open(int observations, int actions, const double *low,
                              const double *high) {
    exarl_open_(observations, actions, low, high, 1);
}
#if defined(__cplusplus)
static inline void exarl_open(int observations, int actions, double low, double high) {
    exarl_open_alike_(observations, actions, low, high);
}
#elif defined(__GNUC__) || __STDC_VERSION__ >= 201112L
/* Chooses by the type of `high`. It takes any number of commas, as in (double[]){-1, -2}. */
#define EXARL_CHOOSE_(...) \
    _Generic((__VA_ARGS__), double *: exarl_open, const double *: exarl_open, \
             default: exarl_open_alike_)
#ifdef __GNUC__
#define exarl_open(observations, actions, ...)                                        \
    do {                                                                              \
        _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wunused-value\"") \
        (__extension__ EXARL_CHOOSE_(__VA_ARGS__))(observations, actions, __VA_ARGS__); \
        _Pragma("GCC diagnostic pop")                                                 \
    } while (0)
#else
#define exarl_open(observations, actions, ...) \
    EXARL_CHOOSE_(__VA_ARGS__)(observations, actions, __VA_ARGS__)
#endif
#endif

/* One of `choices` actions. It arrives in action[0], from 0 up. */
static inline void exarl_open_discrete(int observations, int choices) {
    exarl_connect_(observations, 1);
    exarl_begin_(2, observations, choices);
    exarl_flush_();
}

/* Returns 0 when no more episodes are wanted. The seed is from 1 to 2^31 - 1. */
static inline int exarl_next_episode(unsigned long *seed) {
    int32_t answer;
    exarl_begin_(3, 0, 0);
    answer = exarl_answer_();
    if (seed) *seed = (unsigned long)answer;
    return answer != 0;
}

/* Gives the result of the last action, and gets the next. Returns 0 once the episode is over,
 * by `status` or because the trainer has cut it off. */
static inline int exarl_exchange(const double *observation, double reward, int status,
                                 double *action) {
    const size_t actions = (size_t)exarl_link_.actions;
    exarl_begin_(4, exarl_link_.observations, status);
    exarl_send_(&reward, sizeof reward);
    exarl_send_(observation, (size_t)exarl_link_.observations * sizeof *observation);
    if (status == EXARL_RUNNING)
        return exarl_answer_() && exarl_read_(action, actions * sizeof *action);
    fflush(stdout);
    exarl_flush_();
    return 0;
}

/* Adds a number to the info of the next exchange. */
static inline void exarl_info(const char *key, double value) {
    exarl_begin_(5, (int32_t)strlen(key), 0);
    exarl_send_(&value, sizeof value);
    exarl_send_(key, strlen(key));
}

#endif
