/* Random numbers, drawn as libstdc++ draws them for onnxruntime, so that a seed gives the same. */
#include <math.h>

#include "executor.h"

#define MODULUS 2147483647
#define MULTIPLIER 16807

static uint32_t next_number(uint32_t *state) { return (*state = (uint64_t)*state * MULTIPLIER % MODULUS) - 1; }

static float unit_float(uint32_t *state) {
  return fminf(next_number(state) / (float)(MODULUS - 1), nextafterf(1, 0));
}

static double unit_double(uint32_t *state) {
  double range = MODULUS - 1, low = next_number(state);
  return fmin((low + next_number(state) * range) / (range * range), nextafter(1, 0));
}

/* Normal ones come in pairs, by Marsaglia's polar method. */
#define FILL(type, logarithm, root)                                                \
  static void fill_##type(type *values, int64_t total, bool is_normal, uint32_t *state) { \
    for (int64_t n = 0; n < total;) {                                              \
      if (!is_normal) {                                                            \
        values[n++] = unit_##type(state);                                          \
        continue;                                                                  \
      }                                                                            \
      type x = 2 * unit_##type(state) - 1, y = 2 * unit_##type(state) - 1;         \
      type square = x * x + y * y;                                                 \
      if (square > 1 || square == 0) continue;                                     \
      type factor = root(-2 * logarithm(square) / square);                         \
      values[n++] = y * factor;                                                    \
      if (n < total) values[n++] = x * factor;                                     \
    }                                                                              \
  }

FILL(float, logf, sqrtf)
FILL(double, log, sqrt)

/* The tensor to fill, the number of its generator, the seed, and whether the numbers are normal.
 * If another thread has drawn the same ones meanwhile, it draws again. */
ACTION(draw) {
  const Tensor *tensor = operands[0].tensor;
  atomic_uint *shared = &run->generators[operands[1].integer];
  uint32_t seed = operands[2].integer % MODULUS, before = *shared, state;
  do {
    state = before ? before : seed ? seed : 1;
    if (tensor->type.bits == 64) fill_double(tensor->data, element_count(tensor), operands[3].integer, &state);
    else fill_float(tensor->data, element_count(tensor), operands[3].integer, &state);
  } while (!atomic_compare_exchange_strong(shared, &before, state));
  return 0;
}
