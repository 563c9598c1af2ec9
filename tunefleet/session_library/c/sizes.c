/* The actions that work out the sizes which only a run knows, and that check them. */
#include <inttypes.h>

#include "executor.h"

static int give(Run *run, int32_t result, int64_t size) {
  run->values[result] = (Value){INTEGER, .integer = size};
  return 0;
}

static int too_large(void) { return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs make a size overflow"); }

#define A operands[0].integer
#define B operands[1].integer

ACTION(size_sum) {
  int64_t sum;
  return __builtin_add_overflow(A, B, &sum) ? too_large() : give(run, result, sum);
}

ACTION(size_product) {
  int64_t product;
  return __builtin_mul_overflow(A, B, &product) ? too_large() : give(run, result, product);
}

/* These four are `model_program.OPERATIONS`. */
ACTION(size_floordiv) { return give(run, result, B ? A / B - (A % B && (A < 0) != (B < 0)) : 0); }
ACTION(size_min) { return give(run, result, A < B ? A : B); }
ACTION(size_max) { return give(run, result, A > B ? A : B); }
ACTION(size_broadcast) { return give(run, result, A == 1 ? B : A); }
ACTION(size_less) { return give(run, result, A < B); }

/* A tensor and an axis. */
ACTION(size_of) { return give(run, result, operands[0].tensor->shape[B]); }

/* A tensor and a position in it. */
ACTION(size_in) {
  int64_t size = integer_at(operands[0].tensor, B);
  return give(run, result, size > INT32_MAX ? INT32_MAX : size < -INT32_MAX ? -INT32_MAX : size);
}

/* Two sizes that must be equal, and the node that needs them to be. */
ACTION(require) {
  if (A == B) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs give %.600s sizes that do not fit: %" PRId64 " and %" PRId64,
              operands[2].text, A, B);
}

#undef A
#undef B

/* Indices, the sizes of the axes that they take turns to index, and where they are used. */
ACTION(check_indices) {
  const Tensor *indices = operands[0].tensor;
  for (int64_t n = 0, total = element_count(indices); n < total; n++) {
    int64_t index = integer_at(indices, n), limit = operands[count == 3 ? 1 : 1 + n % (count - 2)].integer;
    if (index < -limit || index >= limit)
      return fail(TUNEFLEET_INVALID_ARGUMENT,
                  "the index %" PRId64 " is not in the range from %" PRId64 " to %" PRId64 ", where %s",
                  index, -limit, limit - 1, operands[count - 1].text);
  }
  return 0;
}

/* An input, the values that the model was built for, and the rule in words. */
ACTION(check_values) {
  const Tensor *given = operands[0].tensor;
  if (!memcmp(given->data, operands[1].tensor->data, byte_count(given))) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT, "%s, since the model was built for that", operands[2].text);
}
