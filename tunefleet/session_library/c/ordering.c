/* TopK, NonZero and Unique. */
#include "executor.h"

#define SIGN (UINT64_C(1) << 63)

/* A tensor seen as three axes, of which the middle one is worked along. */
typedef struct {
  const Tensor *tensor;
  int64_t outer, length, inner;
} Lines;

static Lines along(const Tensor *tensor, int64_t axis) {
  Lines lines = {tensor, 1, tensor->shape[axis], 1};
  for (int32_t n = 0; n < tensor->rank; n++)
    if (n != axis) *(n < axis ? &lines.outer : &lines.inner) *= tensor->shape[n];
  return lines;
}

/* Keys are in the order of their elements, whatever the type. Zero's is SIGN or 0, and every NaN
 * has the greatest. */
static uint64_t key_at(const Tensor *tensor, int64_t position) {
  Type type = tensor->type;
  uint64_t bits = integer_at(tensor, position);
  if (type.code == SIGNED) return bits ^ SIGN;
  if (type.code != FLOATING && type.code != BFLOAT) return bits;
  int exponent_bits = type.bits == 64 ? 11 : type.bits == 16 && type.code == FLOATING ? 5 : 8;
  uint64_t infinity = SIGN - (SIGN >> exponent_bits);
  bits <<= 64 - type.bits;
  uint64_t size = bits & ~SIGN;
  return size > infinity ? UINT64_MAX : bits & SIGN ? SIGN - size : SIGN + size;
}

static void move_elements(Tensor *to, int64_t at, const Tensor *from, int64_t start, int64_t count) {
  int64_t size = from->type.bits / 8;
  memcpy((char *)to->data + at * size, (const char *)from->data + start * size, count * size);
}

typedef struct {
  uint64_t key;
  int64_t index;
} Entry;

static bool is_worse(Entry a, Entry b) { return a.key < b.key || (a.key == b.key && a.index > b.index); }

/* Puts an entry at the root of a heap that has its worst entry there, and restores that order. */
static void replace_worst(Entry *heap, int64_t count, Entry entry) {
  int64_t at = 0;
  for (int64_t child = 1; child < count; at = child, child = 2 * child + 1) {
    child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
    if (!is_worse(heap[child], entry)) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

/* The values and the indices to fill, a tensor, the axis, k, and whether the largest win. */
ACTION(top_k) {
  const Tensor *tensor = operands[2].tensor;
  Tensor *values = operands[0].tensor;
  int64_t *indices = operands[1].tensor->data, k = operands[4].integer;
  uint64_t flip = operands[5].integer ? 0 : UINT64_MAX;
  Lines lines = along(tensor, operands[3].integer);
  Entry *heap = take_workspace(0, 0, k * sizeof *heap, 0, 0);
  if (!heap) return -1;
  for (int64_t line = 0; k && line < lines.outer * lines.inner; line++) {
    int64_t outer = line / lines.inner, inner = line % lines.inner;
    int64_t from = outer * lines.length * lines.inner + inner, to = outer * k * lines.inner + inner;
    for (int64_t n = 0; n < k; n++) heap[n] = (Entry){0, INT64_MAX};
    for (int64_t n = 0; n < lines.length; n++) {
      Entry entry = {key_at(tensor, from + n * lines.inner) ^ flip, n};
      if (is_worse(heap[0], entry)) replace_worst(heap, k, entry);
    }
    for (int64_t last = k - 1; last >= 0; last--) {
      indices[to + last * lines.inner] = heap[0].index;
      move_elements(values, to + last * lines.inner, tensor, from + heap[0].index * lines.inner, 1);
      replace_worst(heap, last, heap[last]);
    }
  }
  return return_workspace(0, 0, heap);
}

/* A tensor. */
ACTION(nonzero) {
  const Tensor *tensor = operands[0].tensor;
  uint64_t zero = tensor->type.code == UNSIGNED || tensor->type.code == BOOLEAN ? 0 : SIGN;
  int64_t total = element_count(tensor), shape[] = {tensor->rank, 0};
  for (int64_t n = 0; n < total; n++) shape[1] += key_at(tensor, n) != zero;
  Tensor *found = new_tensor(run, result, INT64, 2, shape);
  if (!found) return -1;
  int64_t *column = found->data;
  for (int64_t n = 0; n < total; n++) {
    if (key_at(tensor, n) == zero) continue;
    int64_t rest = n;
    for (int32_t axis = tensor->rank - 1; axis > 0; rest /= tensor->shape[axis--])
      column[axis * shape[1]] = rest % tensor->shape[axis];
    *column++ = rest;
  }
  return 0;
}

static int compare_slices(const Lines *lines, int64_t a, int64_t b) {
  for (int64_t n = 0; n < lines->outer * lines->inner; n++) {
    int64_t start = n / lines->inner * lines->length * lines->inner + n % lines->inner;
    uint64_t x = key_at(lines->tensor, start + a * lines->inner);
    uint64_t y = key_at(lines->tensor, start + b * lines->inner);
    if (x != y) return x < y ? -1 : 1;
  }
  return 0;
}

static int compare_stably(const void *left, const void *right, void *lines) {
  int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
  int order = compare_slices(lines, a, b);
  return order ? order : (a > b) - (a < b);
}

/* A tensor, an axis, and whether to sort. It gives the distinct slices, where each is first, which of
 * them each slice is, and how often each occurs. */
ACTION(unique) {
  Tensor tensor = *operands[0].tensor;
  int64_t axis = operands[1].integer, distinct = 0;
  Lines lines = along(&tensor, axis);
  int64_t *order = take_workspace(0, 0, 2 * lines.length * sizeof *order, 0, 0);
  if (!order) return -1;
  int64_t *first_equal = order + lines.length;
  for (int64_t n = 0; n < lines.length; n++) order[n] = n;
  qsort_r(order, lines.length, sizeof *order, compare_stably, &lines);
  for (int64_t n = 0; n < lines.length; n++) {
    bool is_new = !n || compare_slices(&lines, order[n - 1], order[n]);
    first_equal[order[n]] = is_new ? order[n] : first_equal[order[n - 1]];
    distinct += is_new;
  }

  Tensor *slices = new_tensor(run, result, tensor.type, tensor.rank, tensor.shape);
  if (!slices || !new_tensor(run, result + 1, INT64, 1, &distinct) ||
      !new_tensor(run, result + 2, INT64, 1, &lines.length) ||
      !new_tensor(run, result + 3, INT64, 1, &distinct))
    return -1;
  slices->shape[axis] = distinct;
  int64_t *firsts = run->slots[result + 1].tensor.data, *inverse = run->slots[result + 2].tensor.data;
  int64_t *counts = run->slots[result + 3].tensor.data;
  for (int64_t n = 0, next = 0; n < lines.length; n++) {
    int64_t slice = operands[2].integer ? order[n] : n;
    if (first_equal[slice] == slice) {
      for (int64_t outer = 0; outer < lines.outer; outer++)
        move_elements(slices, (outer * distinct + next) * lines.inner, &tensor,
                      (outer * lines.length + slice) * lines.inner, lines.inner);
      firsts[next] = slice, counts[next] = 0, inverse[slice] = next++;
    }
    counts[inverse[slice] = inverse[first_equal[slice]]]++;
  }
  return return_workspace(0, 0, order);
}
