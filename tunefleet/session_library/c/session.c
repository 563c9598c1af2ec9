/* Opens, runs and closes a model. It takes no lock, so a fork can leave none held. */
#include <fcntl.h>
#include <sys/stat.h>

#include "executor.h"

#define MOST_THREADS 1024

typedef struct Session {
  void *weights;
  int32_t threads;
  Pool *_Atomic pool;
  Run *_Atomic runs;
  atomic_uint generators[];
} Session;

static void *map_weights(const char *path) {
  void *weights = MAP_FAILED;
  struct stat status;
  char stamp[ALIGNMENT];
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0 || fstat(file, &status))
    fail(TUNEFLEET_CANNOT_LOAD, "%.800s cannot be read: %s", path, strerror(errno));
  else if (read(file, stamp, sizeof stamp) == sizeof stamp && memcmp(stamp, program.stamp, sizeof stamp))
    fail(TUNEFLEET_CANNOT_LOAD, "%.800s is not from the same export as the library beside it", path);
  else if ((uint64_t)status.st_size != program.weights_bytes)
    fail(TUNEFLEET_CANNOT_LOAD, "%.800s has %lld of its %lld bytes; copy it again", path,
         (long long)status.st_size, (long long)program.weights_bytes);
  else if ((weights = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0)) == MAP_FAILED)
    fail(TUNEFLEET_CANNOT_LOAD, "%.800s cannot be mapped: %s", path, strerror(errno));
  if (file >= 0) close(file);
  return weights == MAP_FAILED ? NULL : weights;
}

static void *open_session(const char *weights_path, int32_t threads, tunefleet_error *error) {
  this_thread = &(Thread){.error = error};
  Session *session = calloc(1, sizeof *session + program.generator_count * sizeof(atomic_uint));
  if (!session) {
    fail(TUNEFLEET_CANNOT_LOAD, "there is no memory left");
  } else if (threads < 0 || threads > MOST_THREADS) {
    fail(TUNEFLEET_INVALID_ARGUMENT, "threads is %d; give a number from 1 to %d", threads, MOST_THREADS);
  } else if (!check_features() && (session->weights = map_weights(weights_path))) {
    int32_t usable = usable_cpus();
    session->threads = threads ? threads : usable < program.tuned_cores ? usable : program.tuned_cores;
    return session;
  }
  free(session);
  return NULL;
}

static void free_run(Run *run) {
  for (int32_t n = 0; run->slots && n < program.value_count; n++)
    free(run->slots[n].shape.data), free(run->slots[n].data.data);
  free_workspaces(&run->thread);
  free(run->values), free(run->operands), free(run->slots), free(run->described), free(run);
}

/* A session keeps as many as there have been callers at once. */
static Run *take_run(Session *session) {
  for (Run *run = session->runs; run; run = run->next)
    if (!atomic_exchange(&run->is_used, true)) return run;
  Run *run = calloc(1, sizeof *run);
  if (!run) return NULL;
  if (!(run->values = calloc(program.value_count, sizeof(Value))) ||
      !(run->slots = calloc(program.value_count, sizeof(Slot))) ||
      !(run->operands = calloc(program.most_operands + 1, sizeof(Value))) ||
      !(run->described = calloc(program.result_count + 1, sizeof(tunefleet_tensor)))) {
    free_run(run);
    return NULL;
  }
  memcpy(run->values, program.values, program.value_count * sizeof(Value));
  run->values[0] = (Value){POINTER, .pointer = session->weights};
  run->generators = session->generators;
  run->is_used = true;
  run->next = session->runs;
  while (!atomic_compare_exchange_weak(&session->runs, &run->next, run)) continue;
  return run;
}

static int execute(Run *run, const Clock *clock) {
  for (run->next_step = 0; run->next_step < program.step_count;) {
    int32_t number = run->next_step++;
    const Step *step = &program.steps[number];
    for (int32_t n = 0; n < step->operand_count; n++)
      run->operands[n] = run->values[program.operands[step->first_operand + n]];
    bool is_timed = clock && clock->counts[number] >= 0;
    int64_t started = is_timed ? now_ns() : 0;
    if (step->act(run, step->result, run->operands, step->operand_count))
      return run->thread.error->code ? -1 : fail(TUNEFLEET_RUN_FAILED, "a kernel failed");
    if (is_timed) clock->nanoseconds[number] += now_ns() - started, clock->counts[number]++;
  }
  for (int32_t n = 0; clock && n < program.value_count; n++) clock->integers[n] = run->values[n].integer;
  run->outputs = (tunefleet_tensors){0, run->described};
  for (const Result *each = program.results; each < program.results + program.result_count; each++)
    if (!(run->state && is_cache(true, each->port)))
      run->described[run->outputs.count++] =
          described(run->values[each->value].tensor, program.outputs.items[each->port].name);
  return 0;
}

static void release(const tunefleet_tensors *outputs) { ((Run *)outputs)->is_used = false; }

static const tunefleet_tensors *run_with(Session *session, State *state, const tunefleet_tensors *inputs,
                                         tunefleet_observer *observer, const Clock *clock, tunefleet_error *error) {
  Run *run = take_run(session);
  if (!run) {
    *error = (tunefleet_error){TUNEFLEET_RUN_FAILED, "there is no memory left"};
    return NULL;
  }
  error->code = 0;
  run->state = state, run->observer = observer, run->thread.error = error;
  run->thread.pool = pool_join(&session->pool, session->threads);
  reclaim_workspaces(this_thread = &run->thread);
  bool has_failed = take_inputs(run, inputs) || execute(run, clock);
  pool_leave(run->thread.pool);
  if (has_failed) release(&run->outputs);
  return has_failed ? NULL : &run->outputs;
}

static const tunefleet_tensors *run_session(void *session, const tunefleet_tensors *inputs,
                                            tunefleet_observer *observer, tunefleet_error *error) {
  return run_with(session, NULL, inputs, observer, NULL, error);
}

/* It does not time a step whose count is negative. */
static const tunefleet_tensors *run_timed(void *session, const Clock *clock, const tunefleet_tensors *inputs,
                                          tunefleet_error *error) {
  return run_with(session, NULL, inputs, NULL, clock, error);
}

/* For the profile that a job takes of its own library, and so free to change. */
__attribute__((visibility("default"))) const struct {
  const int32_t *step_count, *value_count;
  typeof(run_timed) *run;
} tunefleet_clock = {&program.step_count, &program.value_count, run_timed};

static void close_session(void *state) {
  Session *session = state;
  pool_close(session->pool);
  for (Run *run; (run = session->runs); free_run(run)) session->runs = run->next;
  munmap(session->weights, program.weights_bytes);
  free(session);
}

static int32_t threads_of(void *state) { return ((Session *)state)->threads; }

__attribute__((visibility("default"))) const tunefleet_model tunefleet_model_v1 = {
    open_session, run_session,     release,          close_session,
    threads_of,   &program.inputs, &program.outputs, metadata_json,
};

static void *open_state(void *session, tunefleet_error *error) {
  this_thread = &(Thread){.error = error};
  State *state = program.cache_count ? calloc(1, sizeof *state + program.cache_count * sizeof(KeptCache)) : NULL;
  if (state) state->session = session;
  else if (program.cache_count) fail(TUNEFLEET_RUN_FAILED, "there is no memory left");
  else fail(TUNEFLEET_INVALID_ARGUMENT, "the model has no cache to keep: no input with a range of lengths "
                                        "only gains rows and becomes an output");
  return state;
}

/* The caches count their new rows only if the run succeeds. */
static const tunefleet_tensors *run_state(void *own, const tunefleet_tensors *inputs, tunefleet_error *error) {
  State *state = own;
  if (atomic_exchange(&state->is_running, true)) {
    *error = (tunefleet_error){TUNEFLEET_INVALID_ARGUMENT, "another thread is running this state; give each its own"};
    return NULL;
  }
  const tunefleet_tensors *outputs = run_with(state->session, state, inputs, NULL, NULL, error);
  for (int32_t n = 0; outputs && n < program.cache_count; n++) state->caches[n].length = state->caches[n].next_length;
  state->is_running = false;
  return outputs;
}

static int64_t length_of(void *state) { return ((State *)state)->caches[0].length; }

static void rewind_state(void *own, int64_t length) {
  State *state = own;
  for (KeptCache *each = state->caches; each < state->caches + program.cache_count; each++)
    if (length < each->length) each->length = length < 0 ? 0 : length;
}

static void close_state(void *own) {
  State *state = own;
  for (int32_t n = 0; n < program.cache_count; n++) free(state->caches[n].rows.data);
  free(state);
}

__attribute__((visibility("default"))) const tunefleet_states tunefleet_states_v1 = {
    open_state, run_state, length_of, rewind_state, close_state, is_cache,
};
