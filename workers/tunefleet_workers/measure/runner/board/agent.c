/* What a runner uploads to its board at the start of each RPC session. It needs only TVM's runtime
 * and the C library, and nothing of it outlasts the session. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#define ENTRY(name) int __tvm_ffi_##name(void *self, TVMFFIAny *args, int32_t count, TVMFFIAny *result)

static TVMFFIAny integer(int64_t value) { return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value}; }

static int give(TVMFFIAny *result, int64_t value) { return *result = integer(value), 0; }

static int give_bytes(TVMFFIAny *result, const void *data, size_t size) {
  return TVMFFIBytesFromByteArray(&(TVMFFIByteArray){data, size}, result);
}

static int fail(const char *message) { return TVMFFIErrorSetRaisedFromCStr("RuntimeError", message), -1; }

/* Of a string or of bytes, in whichever of its forms the server passes it. */
static TVMFFIByteArray content(const TVMFFIAny *given) {
  switch (given->type_index) {
    case kTVMFFIRawStr: return (TVMFFIByteArray){given->v_c_str, strlen(given->v_c_str)};
    case kTVMFFIByteArrayPtr: return *(TVMFFIByteArray *)given->v_ptr;
    case kTVMFFISmallStr:
    case kTVMFFISmallBytes: return (TVMFFIByteArray){given->v_bytes, given->small_str_len};
    default: return *(TVMFFIByteArray *)(given->v_obj + 1);
  }
}

static int call_global(const char *name, TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  void *function = NULL;
  if (TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function)) return -1;
  *result = (TVMFFIAny){0};
  return function ? TVMFFIFunctionCall(function, args, count, result) : fail("its TVM is of another version");
}

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* The server accepted it last, after it had connected to any tracker. */
static int session_socket(void) {
  struct sockaddr_storage peer;
  for (int descriptor = 1023; descriptor > 2; descriptor--)
    if (!getpeername(descriptor, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) && peer.ss_family != AF_UNIX)
      return descriptor;
  return -1;
}

/* A stock server serves nobody again once a session's process has failed, and waits for ever for
 * one that hangs. So a fork goes on with the session, and this process sees it out and ends well. */
ENTRY(supervise) {
  int session = session_socket(), ends[2], status = 0;
  setsockopt(session, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
  int options[][2] = {{TCP_NODELAY, 1}, {TCP_KEEPIDLE, 5}, {TCP_KEEPINTVL, 2}, {TCP_USER_TIMEOUT, 15000}};
  for (int n = 0; n < 4; n++) setsockopt(session, IPPROTO_TCP, options[n][0], &options[n][1], sizeof(int));
  pid_t fork_id = pipe(ends) ? -1 : fork();
  if (fork_id < 0) return fail(strerror(errno));
  if (!fork_id) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGSEGV, SIG_DFL);
    return 0;
  }
  close(ends[1]);
  struct pollfd watched[] = {{ends[0], POLLIN}, {session, POLLRDHUP}};
  while (poll(watched, 2, -1) < 0) {}
  if (!watched[0].revents) kill(fork_id, SIGKILL);
  waitpid(fork_id, &status, 0);
  if (!watched[1].revents) {
    char message[64];
    snprintf(message, sizeof message, "the session ended with status %d",
             WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status));
    TVMFFIAny told[] = {integer(session), {.type_index = kTVMFFIRawStr, .v_c_str = message}};
    call_global("rpc.ReturnException", told, 2, result);
    /* Closing with a request unread would take the answer along. */
    poll(&watched[1], 1, 2000);
  }
  _exit(0);
}

/* The cores that it may use, as a mask. */
ENTRY(cores) {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? fail(strerror(errno)) : give_bytes(result, &allowed, sizeof allowed);
}

ENTRY(auxiliary) { return give(result, getauxval(args[0].v_int64)); }

/* The start of a file, or nothing. The server's own download trusts a size, which /proc lacks. */
ENTRY(read) {
  static char text[16384];
  FILE *file = fopen(content(args).data, "re");
  size_t size = file ? fread(text, 1, sizeof text, file) : 0;
  if (file) fclose(file);
  return give_bytes(result, text, size);
}

ENTRY(append) {
  FILE *file = fopen(content(args).data, "ae");
  TVMFFIByteArray part = content(args + 1);
  return !file || (fwrite(part.data, 1, part.size, file) != part.size) | fclose(file) ? fail(strerror(errno)) : 0;
}

/* Starts TVM's pool with so many threads, and gives each a core. */
ENTRY(start_threads) {
  cpu_set_t allowed, one;
  sched_getaffinity(0, sizeof allowed, &allowed);
  setenv("TVM_NUM_THREADS", content(args).data, 1);
  setenv("TVM_BIND_THREADS", "0", 1);
  if (call_global("runtime.NumThreads", NULL, 0, result)) return -1;
  pid_t threads[CPU_SETSIZE + 1];
  int known = 0, core = -1;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; tasks && known <= CPU_SETSIZE && (task = readdir(tasks));)
    known += (threads[known] = atoi(task->d_name)) > 0;
  if (tasks) closedir(tasks);
  /* This thread, and then the newest, which are the pool's. */
  for (int n = 0; n < result->v_int64 && n < known; n++) {
    do core = (core + 1) % CPU_SETSIZE; while (!CPU_ISSET(core, &allowed));
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(n ? threads[known - n] : 0, sizeof one, &one);
  }
  return 0;
}

/* Takes a module, an entry, a number of runs and their arguments, and gives nanoseconds. TVM's own
 * timer always makes one run more, which would change what an in-place kernel gives. */
ENTRY(time) {
  TVMFFIAny asked[] = {args[0], args[1], {.type_index = kTVMFFIBool}}, function, nothing = {0};
  if (call_global("ffi.ModuleGetFunction", asked, 3, &function)) return -1;
  if (!function.v_obj) return fail("the library has no such entry");
  int64_t started = now_ns(), status = 0;
  for (int64_t run = 0; run < args[2].v_int64 && !status; run++)
    status = TVMFFIFunctionCall(function.v_obj, args + 3, count - 3, &nothing);
  int64_t elapsed = now_ns() - started;
  TVMFFIObjectDecRef(function.v_obj);
  return status ? status : give(result, elapsed);
}

static unsigned char *data_of(const TVMFFIAny *tensor) {
  return ((DLTensor *)(tensor->type_index == kTVMFFITensor ? tensor->v_obj + 1 : tensor->v_ptr))->data;
}

/* Both take a tensor and its size in bytes. */
ENTRY(fill) { return memset(data_of(args), 1, args[1].v_int64), 0; }

ENTRY(digest) {
  uint64_t hash = 0;
  for (int64_t at = 0, size = args[1].v_int64; at < size; at += 8) {
    uint64_t word = 0;
    at + 8 <= size ? memcpy(&word, data_of(args) + at, 8) : memcpy(&word, data_of(args) + at, size - at);
    hash = ((hash << 23 | hash >> 41) ^ word) * 0x9E3779B97F4A7C15u;
  }
  return give(result, hash);
}

/* The rest lets the runner call a library that is not one of TVM's: a model's session. */

ENTRY(symbol) {
  void *library = dlopen(content(args).data, RTLD_NOW | RTLD_LOCAL);
  void *found = library ? dlsym(library, content(args + 1).data) : NULL;
  return found ? give(result, (intptr_t)found) : fail(dlerror());
}

ENTRY(allocate) {
  void *memory = calloc(1, args[0].v_int64 + 1);
  return memory ? give(result, (intptr_t)memory) : fail(strerror(errno));
}

ENTRY(free) { return free((void *)args[0].v_int64), 0; }

ENTRY(peek) { return give_bytes(result, (void *)args[0].v_int64, args[1].v_int64); }

ENTRY(peek_text) { return give_bytes(result, (void *)args[0].v_int64, strlen((char *)args[0].v_int64)); }

ENTRY(poke) { return memcpy((void *)args[0].v_int64, content(args + 1).data, content(args + 1).size), 0; }

static struct {
  int64_t words[5], returned, nanoseconds, landmark;
  sem_t may_go_on, has_paused;
} call;

static void make_call(void) {
  int64_t *word = call.words, started = now_ns();
  call.returned = ((int64_t(*)(int64_t, int64_t, int64_t, int64_t))word[0])(word[1], word[2], word[3], word[4]);
  call.nanoseconds = now_ns() - started;
}

/* Takes a function's address and up to four integers. */
ENTRY(call) {
  for (int n = 0; n < count; n++) call.words[n] = args[n].v_int64;
  return make_call(), give(result, call.returned);
}

ENTRY(nanoseconds) { return give(result, call.nanoseconds); }

static int observe(int32_t landmark, const void *tensors) {
  call.landmark = landmark, call.returned = (intptr_t)tensors;
  sem_post(&call.has_paused);
  while (sem_wait(&call.may_go_on)) {}
  return 0;
}

static void *make_observed_call(void *unused) {
  while (sem_wait(&call.may_go_on)) {}
  make_call();
  call.landmark = -1;
  sem_post(&call.has_paused);
  return NULL;
}

/* As `call`, with an observer as the third argument. It runs a stretch at each `go_on`. */
ENTRY(begin_observed) {
  pthread_t thread;
  for (int n = 0; n < count; n++) call.words[n] = n == 3 ? (intptr_t)observe : args[n].v_int64;
  sem_init(&call.may_go_on, 0, 0);
  sem_init(&call.has_paused, 0, 0);
  return pthread_create(&thread, NULL, make_observed_call, NULL) ? fail("it has no thread to spare") : pthread_detach(thread);
}

/* Gives the next landmark and its tensors' address, or -1 and what the function returned. */
ENTRY(go_on) {
  sem_post(&call.may_go_on);
  while (sem_wait(&call.has_paused)) {}
  return give_bytes(result, (int64_t[]){call.landmark, call.returned}, 16);
}
