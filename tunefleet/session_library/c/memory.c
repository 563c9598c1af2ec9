/* The actions that give a tensor its shape and its memory. A shape is the last of the operands. */
#include "executor.h"

static Tensor *shaped(Run *run, int32_t result, Type type, const Value *sizes, int32_t rank) {
  Tensor *tensor = new_shape(run, result, rank, NULL);
  if (!tensor) return NULL;
  tensor->type = type;
  for (int32_t axis = 0; axis < rank; axis++) tensor->shape[axis] = sizes[axis].integer;
  return tensor;
}

/* Kernels count elements in 32 bits. */
int check_length(const Tensor *tensor) {
  char text[200];
  int64_t length = element_count(tensor);
  if (0 <= length && length <= INT32_MAX) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs give a tensor the shape %s, which is %s",
              shape_text(text, tensor->rank, tensor->shape), length < 0 ? "impossible" : "too large");
}

/* The number of the value whose memory it takes over, and a type. It lies in the middle of that
 * memory, so that the threads which wrote a half of the last tensor write the same half of it. */
ACTION(allocate) {
  Tensor *tensor = shaped(run, result, operands[1].type, operands + 2, count - 2);
  if (!tensor || check_length(tensor)) return -1;
  Buffer *room = &run->slots[operands[0].integer].data;
  if (!reserve(room, byte_count(tensor))) return -1;
  size_t spare = room->capacity - byte_count(tensor);
  tensor->data = (char *)room->data + spare / 2 / ALIGNMENT * ALIGNMENT;
  return 0;
}

/* The weights, an offset in them, and a type. */
ACTION(weight) {
  Tensor *tensor = shaped(run, result, operands[2].type, operands + 3, count - 3);
  if (tensor) tensor->data = (char *)operands[0].pointer + operands[1].integer;
  return tensor ? 0 : -1;
}

/* A tensor, whose memory it shares. */
ACTION(reshape) {
  const Tensor *source = operands[0].tensor;
  Tensor *tensor = shaped(run, result, source->type, operands + 1, count - 1);
  char from[200], to[200];
  if (!tensor) return -1;
  tensor->data = source->data;
  if (element_count(source) == element_count(tensor)) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs have a tensor of shape %s reshaped to %s",
              shape_text(from, source->rank, source->shape), shape_text(to, tensor->rank, tensor->shape));
}
