/* The actions that call kernels, branch, and handle memory and shapes. Each lists its operands. */
#include <inttypes.h>

#include "executor.h"

#define ACTION(name) int name(Run *run, int32_t result, const Value *operands, int32_t count)

/* TVM's codes for what to do with a size. The heap holds the sizes that only a run knows. */
enum { EQUALS = 0, STORE = 1, EQUALS_STORED = 3 };
enum { GIVEN = 0 };

/* The kernel, the call's number, and the kernel's arguments. */
ACTION(call) {
  Value ignored = {0};
  if (((Kernel *)operands[0].pointer)(NULL, operands + 2, count - 2, &ignored)) return -1;
  if (!run->observer) return 0;
  tunefleet_tensors tensors = {0, run->described};
  for (int32_t n = 2; n < count; n++)
    if (operands[n].kind == TENSOR)
      run->described[tensors.count++] = described(operands[n].tensor, "");
  if (!run->observer(operands[1].integer, &tensors)) return 0;
  return fail(TUNEFLEET_RUN_FAILED, "its observer stopped the run");
}

/* A condition, and the number of a step. */
ACTION(jump_unless) {
  if (!(operands[0].kind == TENSOR ? integer_at(operands[0].tensor, 0) : operands[0].integer))
    run->next_step = operands[1].integer;
  return 0;
}

ACTION(copy) {
  run->values[result] = operands[0];
  return 0;
}

static int check_sizes(const Tensor *shape) {
  char text[200];
  if (element_count(shape) >= 0) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs give a tensor the impossible shape %s",
              shape_text(text, shape->rank, shape->shape));
}

/* A shape, in bytes. */
ACTION(allocate) {
  if (check_sizes(operands[0].tensor)) return -1;
  void *memory = reserve(&run->slots[result].data, element_count(operands[0].tensor));
  run->values[result] = (Value){POINTER, .pointer = memory};
  return memory ? 0 : -1;
}

static int place(Run *run, int32_t result, const Tensor *shape, Type type, void *data) {
  Tensor *tensor = check_sizes(shape) ? NULL : new_shape(run, result, shape->rank, shape->shape);
  if (!tensor) return -1;
  tensor->type = type;
  tensor->data = data;
  return 0;
}

/* Memory, an offset in it, a shape and a type. */
ACTION(view) {
  char *data = (char *)operands[0].pointer + operands[1].integer;
  return place(run, result, operands[2].tensor, operands[3].type, data);
}

/* A tensor and a shape. */
ACTION(reshape) {
  const Tensor *tensor = operands[0].tensor, *shape = operands[1].tensor;
  char from[200], to[200];
  if (element_count(tensor) != element_count(shape))
    return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs have a tensor of shape %s reshaped to %s",
                shape_text(from, tensor->rank, tensor->shape), shape_text(to, shape->rank, shape->shape));
  return place(run, result, shape, tensor->type, tensor->data);
}

/* Its length. */
ACTION(new_heap) { return new_tensor(run, result, INT64, 1, &operands[0].integer) ? 0 : -1; }

static int64_t *heap_in(Value heap) { return heap.kind == TENSOR ? heap.tensor->data : NULL; }

static int64_t size_by(const Value *rule, const int64_t *heap) {
  return rule[0].integer == GIVEN ? rule[1].integer : heap[rule[1].integer];
}

static int match(int64_t size, const Value *rule, int64_t *heap) {
  int64_t code = rule[0].integer, wanted = rule[1].integer;
  if (code == STORE) heap[wanted] = size;
  if (code == EQUALS_STORED) wanted = heap[wanted];
  if (size == wanted || (code != EQUALS && code != EQUALS_STORED)) return 0;
  return fail(TUNEFLEET_INVALID_ARGUMENT,
              "these inputs give a tensor the size %" PRId64 " where the model needs %" PRId64, size, wanted);
}

/* A tensor or a shape, the heap, the rank, and a code and a number for each axis. */
ACTION(match_shape) {
  const Tensor *tensor = operands[0].tensor;
  if (tensor->rank != operands[2].integer)
    return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs give a tensor %d axes where the model needs %d",
                tensor->rank, (int)operands[2].integer);
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    if (match(tensor->shape[axis], &operands[3 + 2 * axis], heap_in(operands[1]))) return -1;
  return 0;
}

/* An integer, the heap, a code and a number. */
ACTION(match_integer) { return match(operands[0].integer, &operands[2], heap_in(operands[1])); }

/* The heap, the rank, and a code and a number for each axis. */
ACTION(make_shape) {
  Tensor *shape = new_shape(run, result, operands[1].integer, NULL);
  if (!shape) return -1;
  for (int32_t axis = 0; axis < shape->rank; axis++)
    shape->shape[axis] = size_by(&operands[2 + 2 * axis], heap_in(operands[0]));
  return 0;
}

/* The heap, a code and a number. */
ACTION(make_integer) {
  run->values[result] = (Value){INTEGER, .integer = size_by(&operands[1], heap_in(operands[0]))};
  return 0;
}

/* A tensor whose elements are sizes. */
ACTION(shape_in) {
  Tensor *shape = new_shape(run, result, element_count(operands[0].tensor), NULL);
  if (!shape) return -1;
  for (int32_t axis = 0; axis < shape->rank; axis++)
    shape->shape[axis] = integer_at(operands[0].tensor, axis);
  return 0;
}

/* A shape or an integer. */
ACTION(to_tensor) {
  bool is_shape = operands[0].kind == TENSOR;
  int64_t length = is_shape ? operands[0].tensor->rank : 1;
  Tensor *tensor = new_tensor(run, result, INT64, is_shape, &length);
  if (!tensor) return -1;
  memcpy(tensor->data, is_shape ? operands[0].tensor->shape : &operands[0].integer, byte_count(tensor));
  return 0;
}

/* Indices, the size of their axis, and where they are used. It gives a copy, since the plan of
 * memory takes this for their last use. */
ACTION(check_indices) {
  const Tensor *indices = operands[0].tensor;
  int64_t limit = operands[1].integer;
  for (int64_t n = 0, total = element_count(indices); n < total; n++) {
    int64_t index = integer_at(indices, n);
    if (index < -limit || index >= limit)
      return fail(TUNEFLEET_INVALID_ARGUMENT,
                  "the index %" PRId64 " is not in the range from %" PRId64 " to %" PRId64 ", where %s",
                  index, -limit, limit - 1, operands[2].text);
  }
  Tensor *checked = new_tensor(run, result, indices->type, indices->rank, indices->shape);
  if (checked) memcpy(checked->data, indices->data, byte_count(checked));
  return checked ? 0 : -1;
}
