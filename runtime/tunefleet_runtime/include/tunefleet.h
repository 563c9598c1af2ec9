/* Runs a model that tunefleet has exported, from C or C++. There is nothing to link but -ldl.
 *
 *     tunefleet_error error;
 *     tunefleet_session *session = tunefleet_open("tuned", 0, &error);
 *     const tunefleet_tensors *outputs = tunefleet_run(session, inputs, 2, &error);
 *     ...
 *     tunefleet_release(session, outputs);
 *     tunefleet_close(session);
 *
 * A function that fails returns NULL, and fills in `error`. Any number of threads may run one
 * session at once, and so may the child of a fork.
 */
#ifndef TUNEFLEET_H
#define TUNEFLEET_H

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TUNEFLEET_CANNOT_LOAD = 1, TUNEFLEET_INVALID_ARGUMENT = 2, TUNEFLEET_RUN_FAILED = 3 };

typedef struct {
  int32_t code;
  char message[1020];
} tunefleet_error;

/* Its elements are in row-major order, with no gaps. */
typedef struct {
  const char *name;
  const char *dtype; /* NumPy's name, such as "float32" or "int64". */
  int32_t rank;
  const int64_t *shape;
  const void *data;
} tunefleet_tensor;

typedef struct {
  int32_t count;
  const tunefleet_tensor *items;
} tunefleet_tensors;

/* What model_session.so exports, as `tunefleet_model_v1`. Use the functions below it. */
typedef int tunefleet_observer(int32_t call, const tunefleet_tensors *arguments);
typedef struct {
  void *(*open)(const char *weights_path, int32_t threads, tunefleet_error *);
  const tunefleet_tensors *(*run)(void *, const tunefleet_tensors *inputs, tunefleet_observer *,
                                  tunefleet_error *);
  void (*release)(const tunefleet_tensors *outputs);
  void (*close)(void *);
  int32_t (*threads)(void *);
  const tunefleet_tensors *inputs, *outputs;
  const char *metadata_json;
} tunefleet_model;

/* And as `tunefleet_states_v1`. */
typedef struct {
  void *(*open)(void *session, tunefleet_error *);
  const tunefleet_tensors *(*run)(void *, const tunefleet_tensors *inputs, tunefleet_error *);
  int64_t (*length)(void *);
  void (*rewind)(void *, int64_t length);
  void (*close)(void *);
  int (*is_cache)(int is_output, int32_t port);
} tunefleet_states;

typedef struct {
  const tunefleet_model *model;
  void *state, *library;
  int descriptor;
} tunefleet_session;

/* Their data is NULL. A size that varies is -1, as is a sequence's rank. */
static inline const tunefleet_tensors *tunefleet_inputs(const tunefleet_session *session) {
  return session->model->inputs;
}

static inline const tunefleet_tensors *tunefleet_outputs(const tunefleet_session *session) {
  return session->model->outputs;
}

/* Inputs go by name, in any order. The outputs are in the model's order, and last until they are
 * released. A sequence is as many tensors as it has, each with the sequence's name. */
static inline const tunefleet_tensors *tunefleet_run(tunefleet_session *session,
                                                     const tunefleet_tensor *inputs, int32_t count,
                                                     tunefleet_error *error) {
  tunefleet_tensors given = {count, inputs};
  return session->model->run(session->state, &given, NULL, error);
}

static inline void tunefleet_release(tunefleet_session *session, const tunefleet_tensors *outputs) {
  if (outputs) session->model->release(outputs);
}

/* No run may be under way. Outputs that were not released go too. */
static inline void tunefleet_close(tunefleet_session *session) {
  if (!session) return;
  if (session->state) session->model->close(session->state);
  if (session->library) dlclose(session->library);
  if (session->descriptor >= 0) close(session->descriptor);
  free(session);
}

/* It keeps a decoder's caches in place between runs. Close it before its session. */
typedef struct {
  const tunefleet_states *calls;
  void *own;
} tunefleet_state;

/* Returns 0 unless it fails. The caches start empty. */
static inline int tunefleet_open_state(tunefleet_session *session, tunefleet_state *state,
                                       tunefleet_error *error) {
  if (!(state->calls = (const tunefleet_states *)dlsym(session->library, "tunefleet_states_v1"))) {
    error->code = TUNEFLEET_INVALID_ARGUMENT;
    strcpy(error->message, "the model was tuned before there were states; tune it again");
    return -1;
  }
  return (state->own = state->calls->open(session->state, error)) ? 0 : -1;
}

/* As `tunefleet_run`, without the caches among the inputs or the outputs. */
static inline const tunefleet_tensors *tunefleet_run_state(tunefleet_state *state,
                                                           const tunefleet_tensor *inputs, int32_t count,
                                                           tunefleet_error *error) {
  tunefleet_tensors given = {count, inputs};
  return state->calls->run(state->own, &given, error);
}

static inline int64_t tunefleet_state_length(tunefleet_state *state) {
  return state->calls->length(state->own);
}

/* Forgets all but the first `length` rows. */
static inline void tunefleet_rewind_state(tunefleet_state *state, int64_t length) {
  state->calls->rewind(state->own, length);
}

static inline void tunefleet_close_state(tunefleet_state *state) { state->calls->close(state->own); }

#ifndef MFD_CLOEXEC
int memfd_create(const char *name, unsigned int flags);
#endif

/* It loads a copy, since dlopen would take a new export at an old path for the one that it has.
 * Returns why it could not, or NULL. */
static inline const char *tunefleet_load_(tunefleet_session *session, const char *path) {
  char chunk[4096];
  Elf64_Ehdr header;
  uint64_t size = 0;
  size_t count;
  FILE *file;
  if ((session->descriptor = memfd_create("model_session.so", 1)) < 0) return strerror(errno);
  if (!(file = fopen(path, "rbe"))) return strerror(errno);
  memset(&header, 0xff, sizeof header);
  while ((count = fread(chunk, 1, sizeof chunk, file)) > 0 &&
         write(session->descriptor, chunk, count) == (ssize_t)count) {
    if (!size && count >= sizeof header) memcpy(&header, chunk, sizeof header);
    size += count;
  }
  fclose(file);
  if (header.e_shoff > size || size - header.e_shoff < (uint64_t)header.e_shnum * header.e_shentsize)
    return "it is cut short, or is no library";
  snprintf(chunk, sizeof chunk, "/proc/self/fd/%d", session->descriptor);
  if (!(session->library = dlopen(chunk, RTLD_NOW | RTLD_LOCAL))) return dlerror();
  session->model = (const tunefleet_model *)dlsym(session->library, "tunefleet_model_v1");
  return session->model ? NULL : "it is not a model's library";
}

/* With `threads` at 0 it takes as many as the model was tuned for, if it may use so many CPUs. */
static inline tunefleet_session *tunefleet_open(const char *folder, int32_t threads,
                                                tunefleet_error *error) {
  char path[4096];
  const char *cause = "there is no memory left";
  tunefleet_session *session = (tunefleet_session *)calloc(1, sizeof *session);
  snprintf(path, sizeof path, "%s/model_session.so", folder);
  if (!session || (cause = tunefleet_load_(session, path))) {
    error->code = TUNEFLEET_CANNOT_LOAD;
    snprintf(error->message, sizeof error->message, "%.500s cannot be loaded: %.400s", path, cause);
  } else {
    snprintf(path, sizeof path, "%s/model_weights.bin", folder);
    if ((session->state = session->model->open(path, threads, error))) return session;
  }
  tunefleet_close(session);
  return NULL;
}

#ifdef __cplusplus
}
#endif
#endif
