/* A model as a list of steps over numbered values. `program.py` writes one for each model. */
#pragma once

#include <stdint.h>

#include "tunefleet.h"

#define ALIGNMENT 64

/* These three have the layouts of DLDataType, DLTensor and TVMFFIAny, which kernels take. */
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} Type;

typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  Type type;
  int64_t *shape, *strides;
  uint64_t offset;
} Tensor;

typedef struct {
  int32_t kind, padding;
  union {
    int64_t integer;
    double number;
    void *pointer;
    const char *text;
    Type type;
    Tensor *tensor;
  };
} Value;

enum { SIGNED = 0, UNSIGNED = 1, FLOATING = 2, BFLOAT = 4, BOOLEAN = 6 };
enum { INTEGER = 1, POINTER = 4, TYPE = 5, TENSOR = 7, TEXT = 8 };

typedef int Kernel(void *, const Value *arguments, int32_t count, Value *result);

typedef struct Run Run;

/* It sets the value numbered `result`, and perhaps the next few. It returns 0 unless it fails.
 * The comment above each one lists its operands. */
typedef int Action(Run *, int32_t result, const Value *operands, int32_t count);
#define ACTION(name) int name(Run *run, int32_t result, const Value *operands, int32_t count)

typedef struct {
  Action *act;
  int32_t result, first_operand, operand_count;
} Step;

/* On x86, a bit that `cpuid` gives, and the registers that the system must save. On Arm, a bit of
 * the auxiliary vector's entry number `leaf`. */
typedef struct {
  const char *name;
  uint32_t leaf, subleaf, reg, bit, saved_state;
} Feature;

typedef struct {
  int32_t port, value;
} Result;

typedef struct {
  int32_t input, output, axis;
} Cache;

/* Value 0 is the address of the weights, and the inputs follow it. */
typedef struct {
  const Value *values;
  const Step *steps;
  const int32_t *operands;
  const Result *results;
  const Cache *caches;
  int32_t value_count, step_count, result_count, cache_count, generator_count, most_operands;
  tunefleet_tensors inputs, outputs;
  const Feature *features; /* Up to one with no name. */
  int32_t tuned_cores;
  uint64_t weights_bytes;
  const char *stamp; /* The first ALIGNMENT bytes of the weights. */
} Program;

extern const Program program;
extern const char metadata_json[];
