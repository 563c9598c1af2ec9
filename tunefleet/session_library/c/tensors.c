/* Tensors, their memory and their types, and the report of a failure. */
#include <inttypes.h>
#include <stdarg.h>

#include "executor.h"

#define CPU 1

_Thread_local Thread *this_thread;

static const struct {
  const char *name;
  uint8_t code, bits;
} types[] = {
    {"float32", FLOATING, 32}, {"int64", SIGNED, 64},     {"int32", SIGNED, 32},
    {"int16", SIGNED, 16},     {"int8", SIGNED, 8},       {"uint64", UNSIGNED, 64},
    {"uint32", UNSIGNED, 32},  {"uint16", UNSIGNED, 16},  {"uint8", UNSIGNED, 8},
    {"float64", FLOATING, 64}, {"float16", FLOATING, 16}, {"bfloat16", BFLOAT, 16},
    {"bool", BOOLEAN, 8},      {NULL, 0, 0},
};

int fail(int32_t code, const char *format, ...) {
  tunefleet_error *error = this_thread->error;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  error->code = code;
  return -1;
}

void *reserve(Buffer *buffer, int64_t bytes) {
  if (buffer->data && (uint64_t)bytes <= buffer->capacity) return buffer->data;
  free(buffer->data);
  buffer->capacity = ((size_t)bytes / ALIGNMENT + 1) * ALIGNMENT;
  if (!(buffer->data = bytes < 0 ? NULL : aligned_alloc(ALIGNMENT, buffer->capacity)))
    fail(TUNEFLEET_RUN_FAILED, "the model needs %" PRId64 " more bytes of memory", bytes);
  return buffer->data;
}

/* As `reserve`, but it keeps the contents, and leaves room to grow again. */
void *grow(Buffer *buffer, int64_t bytes) {
  if (buffer->data && (uint64_t)bytes <= buffer->capacity) return buffer->data;
  Buffer larger = {0};
  if (!reserve(&larger, buffer->data ? 2 * bytes : bytes)) return NULL;
  if (buffer->data) memcpy(larger.data, buffer->data, buffer->capacity);
  free(buffer->data);
  return (*buffer = larger).data;
}

/* -1 if there is no such number. */
static int64_t product(const Tensor *tensor, int64_t factor) {
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    if (tensor->shape[axis] < 0 || __builtin_mul_overflow(factor, tensor->shape[axis], &factor))
      return -1;
  return factor;
}

int64_t element_count(const Tensor *tensor) { return product(tensor, 1); }

int64_t byte_count(const Tensor *tensor) { return product(tensor, tensor->type.bits / 8); }

/* A float gives its bits. */
int64_t integer_at(const Tensor *tensor, int64_t at) {
  const void *data = tensor->data;
  bool is_signed = tensor->type.code == SIGNED;
  switch (tensor->type.bits) {
    case 8: return is_signed ? ((const int8_t *)data)[at] : ((const uint8_t *)data)[at];
    case 16: return is_signed ? ((const int16_t *)data)[at] : ((const uint16_t *)data)[at];
    case 32: return is_signed ? ((const int32_t *)data)[at] : (int64_t)((const uint32_t *)data)[at];
    default: return ((const int64_t *)data)[at];
  }
}

/* Without `sizes`, the caller fills them in. */
Tensor *new_shape(Run *run, int32_t value, int32_t rank, const int64_t *sizes) {
  Slot *slot = &run->slots[value];
  int64_t *own = reserve(&slot->shape, rank * sizeof *sizes);
  if (!own) return NULL;
  if (sizes) memcpy(own, sizes, rank * sizeof *sizes);
  slot->tensor = (Tensor){.device_type = CPU, .rank = rank, .shape = own};
  run->values[value] = (Value){TENSOR, .tensor = &slot->tensor};
  return &slot->tensor;
}

Tensor *new_tensor(Run *run, int32_t value, Type type, int32_t rank, const int64_t *sizes) {
  Tensor *tensor = new_shape(run, value, rank, sizes);
  if (!tensor) return NULL;
  tensor->type = type;
  tensor->data = reserve(&run->slots[value].data, byte_count(tensor));
  return tensor->data ? tensor : NULL;
}

Type type_named(const char *name) {
  int n = 0;
  while (types[n].name && strcmp(types[n].name, name)) n++;
  return (Type){types[n].code, types[n].bits, 1};
}

tunefleet_tensor described(const Tensor *tensor, const char *name) {
  int n = 0;
  while (types[n].name && (types[n].code != tensor->type.code || types[n].bits != tensor->type.bits))
    n++;
  return (tunefleet_tensor){name, types[n].name, tensor->rank, tensor->shape, tensor->data};
}

const char *shape_text(char text[static 200], int32_t rank, const int64_t *sizes) {
  int length = sprintf(text, "[");
  for (int32_t axis = 0; axis < rank && length < 170; axis++)
    length += sprintf(text + length, sizes[axis] == -1 ? "%s?" : "%s%" PRId64, axis ? ", " : "", sizes[axis]);
  strcpy(text + length, "]");
  return text;
}
