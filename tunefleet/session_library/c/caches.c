/* A decoder's caches. Inside a run their growing axis comes first, so that a state can keep them
 * and add rows without moving any. */
#include <inttypes.h>

#include "executor.h"

/* A tensor as the model has it: each of its rows lies in `parts` pieces of `bytes`. */
typedef struct {
  int64_t parts, bytes;
} Pieces;

static Pieces pieces_of(const Tensor *rows, int64_t axis) {
  Pieces pieces = {1, rows->type.bits / 8};
  for (int32_t n = 1; n < rows->rank; n++) *(n <= axis ? &pieces.parts : &pieces.bytes) *= rows->shape[n];
  return pieces;
}

static char *piece_at(const Tensor *rows, Pieces pieces, int64_t row, int64_t part) {
  return (char *)rows->data + (row * pieces.parts + part) * pieces.bytes;
}

static void copy_in(Tensor *rows, int64_t axis, int64_t part, int64_t first, const Tensor *from, int64_t count) {
  Pieces pieces = pieces_of(rows, axis);
  const char *source = (const char *)from->data + part * from->shape[axis] * pieces.bytes;
  for (int64_t n = 0; n < count; n++)
    memcpy(piece_at(rows, pieces, first + n, part), source + n * pieces.bytes, pieces.bytes);
}

/* The number of a cache, a type, and its shape with any length. A state stands in for the input. */
ACTION(kept_input) {
  if (!run->state) return 0;
  KeptCache *kept = &run->state->caches[operands[0].integer];
  Tensor *past = new_shape(run, result, count - 2, NULL);
  if (!past) return -1;
  past->type = operands[1].type;
  for (int32_t axis = 0; axis < past->rank; axis++) past->shape[axis] = operands[2 + axis].integer;
  int64_t *length = &past->shape[program.caches[operands[0].integer].axis];
  *length = 1;
  if (kept->length && kept->row_bytes != byte_count(past))
    return fail(TUNEFLEET_INVALID_ARGUMENT, "the state holds a batch of another size; rewind it to 0 first");
  kept->row_bytes = byte_count(past), *length = kept->length;
  return 0;
}

/* The number of a cache or -1, the past, the new rows, perhaps where they start in each sequence of
 * the batch, the axis, the length of the result, and the node. */
ACTION(extend) {
  const Tensor *past = operands[1].tensor, *added = operands[2].tensor;
  const Tensor *starts = operands[3].kind == TENSOR ? operands[3].tensor : NULL;
  int64_t axis = operands[count - 3].integer, length = operands[count - 2].integer, more = added->shape[axis];
  KeptCache *kept = run->state && operands[0].integer >= 0 ? &run->state->caches[operands[0].integer] : NULL;
  Tensor *rows = new_shape(run, result, added->rank, added->shape);
  if (!rows) return -1;
  rows->type = added->type;
  memmove(rows->shape + 1, rows->shape, axis * sizeof *rows->shape);
  rows->shape[0] = length;
  if (check_length(rows)) return -1;
  if (!(rows->data = grow(kept ? &kept->rows : &run->slots[result].data, byte_count(rows)))) return -1;
  if (kept) kept->next_length = length;

  Pieces pieces = pieces_of(rows, axis);
  for (int64_t part = 0; part < pieces.parts; part++) {
    int64_t start = starts ? integer_at(starts, part * element_count(starts) / pieces.parts) : past->shape[axis];
    if (start < 0 || start > past->shape[axis] || start + more > length)
      return fail(TUNEFLEET_INVALID_ARGUMENT,
                  "these inputs have %.600s add %" PRId64 " rows after %" PRId64 ", but its cache has %" PRId64
                  " and may grow to %" PRId64, operands[count - 1].text, more, start, past->shape[axis], length);
    if (!kept) copy_in(rows, axis, part, 0, past, start);
    copy_in(rows, axis, part, start, added, more);
    for (int64_t row = start + more; row < length; row++) memset(piece_at(rows, pieces, row, part), 0, pieces.bytes);
  }
  return 0;
}

/* The rows of a cache, and the axis that they lie along in the output. A state gives no such output. */
ACTION(unfold) {
  if (run->state) return 0;
  const Tensor *rows = operands[0].tensor;
  int64_t axis = operands[1].integer, length = rows->shape[0];
  Tensor *present = new_tensor(run, result, rows->type, rows->rank, rows->shape);
  if (!present) return -1;
  memmove(present->shape, present->shape + 1, axis * sizeof *rows->shape);
  present->shape[axis] = length;
  Pieces pieces = pieces_of(rows, axis);
  for (int64_t n = 0; n < pieces.parts * length; n++)
    memcpy((char *)present->data + n * pieces.bytes, piece_at(rows, pieces, n % length, n / length), pieces.bytes);
  return 0;
}

int is_cache(int is_output, int32_t port) {
  for (int32_t n = 0; n < program.cache_count; n++)
    if ((is_output ? program.caches[n].output : program.caches[n].input) == port) return true;
  return false;
}
