/* The functions from which policy.c is made. It gets those that it calls, which are found by
 * name, so each is one paragraph and calls only earlier ones. */

static float clipped(float x, float bound) {
    return x < -bound ? -bound : x > bound ? bound : x;
}

/* Beyond the bound it grows as a logarithm. */
static float soft_clipped(float x, float bound) {
    const float excess = fabsf(clipped(x, 1e30f)) - bound;
    return excess > 0 ? copysignf(bound + logf(1 + excess), x) : x;
}

/* How far x is outside its range, in margins, but at most 2. */
static float outside(float x, float low, float high, float per_margin) {
    return fminf(fmaxf(low - x, x - high), 2 / per_margin) * per_margin;
}

/* The integrator on a set point. It does not grow while the actions are saturated. */
static float trimmed(float trim, float error, float gain, float first_error, float extra_gain,
                     float small_error, float largest, int saturated) {
    const float bounded = clipped(error, 1000 * small_error), size = bounded / small_error;
    const float change =
        gain * clipped(error, fabsf(trim) + first_error) + extra_gain * bounded / (1 + size * size);
    return saturated && change * trim >= 0 ? trim : clipped(trim + change, largest);
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-clipped(x, 80)));
}

/* Several times faster than tanhf. */
static float tangent(float x) {
    return 2 * sigmoid(2 * x) - 1;
}

static float relu(float x) {
    return x > 0 ? x : 0;
}

static float elu(float x) {
    return x > 0 ? x : expm1f(x);
}

/* By the exponent's bits. Under -ffast-math, isfinite and comparisons take every number to be
 * finite, and without `volatile` a compiler may do the same with the bits. */
static int all_finite(const float *x, int count) {
    for (int i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        const volatile uint32_t seen = bits;
        if ((seen >> 23 & 0xFF) == 0xFF) return 0;
    }
    return 1;
}

/* Likewise, and below 2^128 in size, as a float is. */
static int all_in_range(const double *x, int count) {
    for (int i = 0; i < count; i++) {
        uint64_t bits;
        memcpy(&bits, x + i, sizeof bits);
        const volatile uint64_t seen = bits;
        if ((seen >> 52 & 0x7FF) >= 1023 + 128) return 0;
    }
    return 1;
}

/* Returns 0 if the index is none of the choices. */
static int one_hot(float *y, float index, int choices) {
    int found = 0;
    for (int i = 0; i < choices; i++) {
        const int is_it = !(index < (float)i || index > (float)i);
        y[i] = (float)is_it;
        found |= is_it;
    }
    return found;
}

/* y += x kernel, with a kernel of (inputs, outputs). Sixteen sums at a time stay in registers. */
static void add_product(float *restrict y, const float *restrict x, const float *restrict kernel,
                        int inputs, int outputs) {
    const int whole = outputs / 16 * 16;
    for (int first = 0; first < whole; first += 16) {
        float a[4] = {0}, b[4] = {0}, c[4] = {0}, d[4] = {0};
        const float *row = kernel + first;
        for (int i = 0; i < inputs; i++) {
            const float *k = row + (size_t)i * (size_t)outputs, value = x[i];
            for (int j = 0; j < 4; j++) {
                a[j] += value * k[j];
                b[j] += value * k[j + 4];
                c[j] += value * k[j + 8];
                d[j] += value * k[j + 12];
            }
        }
        for (int j = 0; j < 4; j++) {
            y[first + j] += a[j];
            y[first + j + 4] += b[j];
            y[first + j + 8] += c[j];
            y[first + j + 12] += d[j];
        }
    }
    for (int j = whole; j < outputs; j++) {
        float sum = 0;
        for (int i = 0; i < inputs; i++) sum += x[i] * kernel[i * outputs + j];
        y[j] += sum;
    }
}

static void dense(float *y, const float *x, const float *kernel, const float *bias, int inputs,
                  int outputs) {
    for (int j = 0; j < outputs; j++) y[j] = bias ? bias[j] : 0;
    add_product(y, x, kernel, inputs, outputs);
}

static void layer_norm(float *y, const float *x, const float *gamma, const float *beta, int count,
                       float epsilon) {
    float mean = 0, variance = 0;
    for (int i = 0; i < count; i++) mean += x[i];
    mean /= (float)count;
    for (int i = 0; i < count; i++) variance += (x[i] - mean) * (x[i] - mean);
    const float scale = 1 / sqrtf(variance / (float)count + epsilon);
    for (int i = 0; i < count; i++) y[i] = (x[i] - mean) * scale * gamma[i] + beta[i];
}

/* From (any height, width, channels) to (rows, columns, filters), with no padding. */
static void convolution(float *y, const float *x, const float *kernel, const float *bias, int width,
                        int channels, int side, int stride, int rows, int columns, int filters) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) {
            float *pixel = y + (row * columns + column) * filters;
            for (int j = 0; j < filters; j++) pixel[j] = bias[j];
            for (int i = 0; i < side; i++)
                add_product(pixel, x + ((row * stride + i) * width + column * stride) * channels,
                            kernel + i * side * channels * filters, side * channels, filters);
            for (int j = 0; j < filters; j++) pixel[j] = relu(pixel[j]);
        }
}

/* The gates are in the order input, forget, candidate, output. */
static void lstm(float *h, float *c, const float *gates, int n) {
    for (int i = 0; i < n; i++) {
        c[i] = sigmoid(gates[n + i]) * c[i] + sigmoid(gates[i]) * tangent(gates[2 * n + i]);
        h[i] = sigmoid(gates[3 * n + i]) * tangent(c[i]);
    }
}

/* The gates are in the order update, reset, candidate. */
static void gru(float *h, const float *from_x, const float *from_h, int n) {
    for (int i = 0; i < n; i++) {
        const float update = sigmoid(from_x[i] + from_h[i]);
        const float reset = sigmoid(from_x[n + i] + from_h[n + i]);
        const float candidate = tangent(from_x[2 * n + i] + reset * from_h[2 * n + i]);
        h[i] = update * h[i] + (1 - update) * candidate;
    }
}

/* h and x hold n real parts, and then n imaginary ones. So does lambda, and then n sizes. */
static void lru(float *h, const float *x, const float *lambda, int n) {
    for (int i = 0; i < n; i++) {
        const float real = h[i], imaginary = h[n + i], size = lambda[2 * n + i];
        h[i] = lambda[i] * real - lambda[n + i] * imaginary + size * x[i];
        h[n + i] = lambda[n + i] * real + lambda[i] * imaginary + size * x[n + i];
    }
}

/* One head's reading of `count` steps, which are keys and then values. Newer ones come first. */
static void attend(float *read, float *weights, const float *query, const float *steps, int count,
                   int depth, int units) {
    float most = 0, total = 0;
    for (int t = 0; t < count; t++) {
        float sum = 0;
        for (int i = 0; i < depth; i++) sum += query[i] * steps[2 * units * t + i];
        weights[t] += sum / sqrtf((float)depth);
        most = t == 0 || weights[t] > most ? weights[t] : most;
    }
    for (int t = 0; t < count; t++) total += weights[t] = expf(weights[t] - most);
    for (int i = 0; i < depth; i++) read[i] = 0;
    for (int t = 0; t < count; t++)
        for (int i = 0; i < depth; i++)
            read[i] += weights[t] / total * steps[2 * units * t + units + i];
}

/* Between 0 and 1, by SplitMix64. */
static double uniform(uint64_t *state) {
    uint64_t z = *state += UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ (z >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94D049BB133111EB);
    return ((double)((z ^ (z >> 31)) >> 12) + 0.5) / 4503599627370496.0;
}

static float normal(uint64_t *state) {
    const double radius = sqrt(-2 * log(uniform(state)));
    return (float)(radius * cos(6.283185307179586 * uniform(state)));
}

static int any_legal(const unsigned char *legal, int choices) {
    for (int i = 0; i < choices; i++)
        if (legal[i]) return 1;
    return 0;
}

static float best(const float *scores, const unsigned char *legal, int choices) {
    int found = -1;
    for (int i = 0; i < choices; i++)
        if (legal[i] && (found < 0 || scores[i] > scores[found])) found = i;
    return (float)found;
}
