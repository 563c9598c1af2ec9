/* What the parts of the executor share. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "program.h"

/* Memory that is kept from one run to the next, and only grows. */
typedef struct {
  void *data;
  size_t capacity;
} Buffer;

typedef struct Workspace {
  Buffer buffer;
  bool is_used;
  struct Workspace *next;
} Workspace;

typedef struct Pool Pool;

/* What a kernel's calls back to us need. */
typedef struct {
  Pool *pool;
  Workspace *workspaces;
  tunefleet_error *error;
} Thread;

extern _Thread_local Thread *this_thread;

/* What one value's tensor lives in. */
typedef struct {
  Tensor tensor;
  Buffer shape, data;
} Slot;

typedef struct {
  Buffer rows;
  int64_t row_bytes, length, next_length;
} KeptCache;

/* A decoder's caches between its runs. */
typedef struct {
  struct Session *session;
  atomic_bool is_running;
  KeptCache caches[];
} State;

/* What a timed run fills in: the first two for each step, and the last for each value. */
typedef struct {
  int64_t *nanoseconds, *counts, *integers;
} Clock;

/* One caller has it from the start of a run until it releases the outputs. */
struct Run {
  tunefleet_tensors outputs;
  atomic_bool is_used;
  Run *next;
  Value *values, *operands;
  Slot *slots;
  tunefleet_tensor *described;
  int32_t next_step;
  tunefleet_observer *observer;
  State *state;
  atomic_uint *generators;
  Thread thread;
};

/* tensors.c. Whatever returns NULL has filled in this thread's error. */
int fail(int32_t code, const char *format, ...) __attribute__((format(printf, 2, 3)));
void *reserve(Buffer *, int64_t bytes);
void *grow(Buffer *, int64_t bytes);
int64_t element_count(const Tensor *);
int64_t byte_count(const Tensor *);
int64_t integer_at(const Tensor *, int64_t position);
Tensor *new_shape(Run *, int32_t value, int32_t rank, const int64_t *sizes);
Tensor *new_tensor(Run *, int32_t value, Type, int32_t rank, const int64_t *sizes);
Type type_named(const char *);
tunefleet_tensor described(const Tensor *, const char *name);
const char *shape_text(char text[static 200], int32_t rank, const int64_t *sizes);
#define INT64 ((Type){SIGNED, 64, 1})

/* inputs.c */
int take_inputs(Run *, const tunefleet_tensors *given);

/* memory.c */
int check_length(const Tensor *);

/* caches.c */
int is_cache(int is_output, int32_t port);

/* kernel_host.c */
void *take_workspace(int, int, uint64_t bytes, int, int);
int return_workspace(int, int, void *);
void reclaim_workspaces(Thread *);
void free_workspaces(Thread *);

/* pool.c */
typedef struct {
  void *barrier;
  int32_t task_count;
} Group;
typedef int Task(int number, Group *, void *closure);
Pool *pool_join(Pool *_Atomic *shared, int32_t size);
void pool_leave(Pool *);
void pool_close(Pool *);
int pool_launch(Task *, void *closure, int);

/* machine.c */
int64_t now_ns(void);
int check_features(void);
int32_t usable_cpus(void);
