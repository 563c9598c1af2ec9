/* Checks a caller's inputs, and copies them to where the kernels can read them. */
#include <inttypes.h>

#include "executor.h"

#define FIRST_INPUT 1

static const tunefleet_tensor *named(const tunefleet_tensors *tensors, const char *name) {
  for (int32_t n = 0; name && n < tensors->count; n++)
    if (tensors->items[n].name && !strcmp(tensors->items[n].name, name)) return &tensors->items[n];
  return NULL;
}

static int refuse_name(const char *name, const char *fault) {
  char names[700] = "nothing";
  size_t length = 0;
  for (int32_t n = 0; n < program.inputs.count && length < sizeof names; n++)
    length += snprintf(names + length, sizeof names - length, "%s'%s'", n ? ", " : "",
                       program.inputs.items[n].name);
  return fail(TUNEFLEET_INVALID_ARGUMENT, "input '%.200s' %s; the model takes %s", name, fault, names);
}

static bool fits(const tunefleet_tensor *given, const tunefleet_tensor *port) {
  for (int32_t axis = 0; given->rank == port->rank && axis < port->rank; axis++)
    if (given->shape[axis] < 0 || (port->shape[axis] >= 0 && given->shape[axis] != port->shape[axis])) return false;
  return given->rank == port->rank;
}

static int take_input(Run *run, int32_t number, const tunefleet_tensor *given) {
  const tunefleet_tensor *port = &program.inputs.items[number];
  if (run->state && is_cache(false, number)) return given ? refuse_name(port->name, "is kept by the state") : 0;
  if (!given) return refuse_name(port->name, "is missing");
  if (!given->dtype || strcmp(given->dtype, port->dtype))
    return fail(TUNEFLEET_INVALID_ARGUMENT, "input '%.200s' holds %.40s, but the model takes %s",
                port->name, given->dtype ? given->dtype : "no type", port->dtype);
  if (!fits(given, port)) {
    char theirs[200], ours[200];
    return fail(TUNEFLEET_INVALID_ARGUMENT,
                "input '%.200s' has the shape %s, but the model was tuned for %s", port->name,
                shape_text(theirs, given->rank, given->shape),
                shape_text(ours, port->rank, port->shape));
  }
  Tensor *own = new_tensor(run, FIRST_INPUT + number, type_named(port->dtype), port->rank, given->shape);
  if (!own) return -1;
  if (!byte_count(own)) return 0;
  if (!given->data) return fail(TUNEFLEET_INVALID_ARGUMENT, "input '%.200s' has no data", port->name);
  memcpy(own->data, given->data, byte_count(own));
  return 0;
}

int take_inputs(Run *run, const tunefleet_tensors *given) {
  for (const tunefleet_tensor *each = given->items; each < given->items + given->count; each++) {
    if (!named(&program.inputs, each->name))
      return refuse_name(each->name ? each->name : "", "is unknown");
    if (named(given, each->name) != each) return refuse_name(each->name, "is given twice");
  }
  for (int32_t n = 0; n < program.inputs.count; n++)
    if (take_input(run, n, named(given, program.inputs.items[n].name))) return -1;
  return 0;
}

/* An input's number, an axis, the ends of its range, and what sets those. It gives the size. */
ACTION(input_size) {
  int64_t number = operands[0].integer, axis = operands[1].integer, low = operands[2].integer;
  int64_t high = operands[3].integer, size = run->values[FIRST_INPUT + number].tensor->shape[axis];
  char wanted[64];
  run->values[result] = (Value){INTEGER, .integer = size};
  if (low <= size && size <= high) return 0;
  sprintf(wanted, low == high ? "%" PRId64 : "%" PRId64 "..%" PRId64, low, high);
  return fail(TUNEFLEET_INVALID_ARGUMENT, "input '%.200s' has the size %" PRId64 " on axis %d, but %.400s %s",
              program.inputs.items[number].name, size, (int)axis, operands[4].text, wanted);
}
