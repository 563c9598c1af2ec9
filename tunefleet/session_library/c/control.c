/* The actions that call kernels, jump, and pass values in and out of branches and loops. */
#include "executor.h"

/* The kernel, the place among its arguments of its only output or else -1, and the arguments. */
ACTION(call) {
  const Value *arguments = operands + 2;
  Value ignored = {0};
  if (operands[1].integer >= 0 && !element_count(arguments[operands[1].integer].tensor)) return 0;
  for (const Value *size = operands + count - 1; size >= arguments && size->kind == INTEGER; size--)
    if (size->integer != (int32_t)size->integer)
      return fail(TUNEFLEET_INVALID_ARGUMENT, "these inputs make a size too large for a kernel");
  return ((Kernel *)operands[0].pointer)(NULL, arguments, count - 2, &ignored);
}

/* The number of a landmark, and its tensor. */
ACTION(observe) {
  if (!run->observer) return 0;
  tunefleet_tensor tensor = described(operands[1].tensor, "");
  if (!run->observer(operands[0].integer, &(tunefleet_tensors){1, &tensor})) return 0;
  return fail(TUNEFLEET_RUN_FAILED, "its observer stopped the run");
}

/* A condition, and the number of a step. */
ACTION(jump_unless) {
  if (!(operands[0].kind == TENSOR ? integer_at(operands[0].tensor, 0) : operands[0].integer))
    run->next_step = operands[1].integer;
  return 0;
}

/* A tensor. The copy has memory of its own. */
ACTION(duplicate) {
  const Tensor *tensor = operands[0].tensor;
  Tensor *copy = new_tensor(run, result, tensor->type, tensor->rank, tensor->shape);
  if (copy) memcpy(copy->data, tensor->data, byte_count(copy));
  return copy ? 0 : -1;
}

/* The number of a duplicate, which trades places with the result. */
ACTION(exchange) {
  Slot *own = &run->slots[result], *other = &run->slots[operands[0].integer], held = *own;
  *own = *other, *other = held;
  return 0;
}

/* A tensor. The result, a stack of those, gains it. */
ACTION(append) {
  const Tensor *item = operands[0].tensor;
  Slot *slot = &run->slots[result];
  int64_t *shape = slot->tensor.shape, bytes = byte_count(item);
  if (!shape[0]) memcpy(shape + 1, item->shape, item->rank * sizeof *shape);
  if (memcmp(shape + 1, item->shape, item->rank * sizeof *shape))
    return fail(TUNEFLEET_INVALID_ARGUMENT, "with these inputs, a loop's turns give different shapes");
  shape[0]++;
  if (check_length(&slot->tensor) || !(slot->tensor.data = grow(&slot->data, shape[0] * bytes))) return -1;
  memcpy((char *)slot->tensor.data + (shape[0] - 1) * bytes, item->data, bytes);
  return 0;
}
