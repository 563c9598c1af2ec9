/* A session's threads. Each has its own task of a parallel loop, so that it finds the same data in
 * its cache at every kernel. The caller does any task whose thread has not yet begun it, so a thread
 * that sleeps, or has no CPU, holds nothing up. */
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#include "executor.h"

#define APART _Alignas(128)
#define SPINS_BETWEEN_YIELDS 512
#define AWAKE_IN_A_RUN_NS 5000000
#define AWAKE_BETWEEN_RUNS_NS 300000

typedef struct {
  APART atomic_uint claimed_round;
  APART pthread_t handle;
  bool is_started;
  Pool *pool;
  Thread thread;
} Worker;

struct Pool {
  pid_t process;
  int32_t size;
  atomic_int runs, sleepers;
  atomic_bool is_closed;
  APART atomic_bool is_taken;
  APART atomic_uint round;
  Task *task;
  void *closure;
  tunefleet_error *error;
  APART atomic_int unfinished;
  atomic_bool has_failed;
  Worker workers[]; /* The first stands for the caller. */
};

/* Returns whether it gave way to other threads. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
  return ++*spins % SPINS_BETWEEN_YIELDS == 0 && !sched_yield();
}

static unsigned await_round(Pool *pool, unsigned last) {
  unsigned round, spins = 0;
  for (int64_t since = 0; (round = pool->round) == last;) {
    if (!spin(&spins)) continue;
    if (!since) since = now_ns();
    if (now_ns() - since < (pool->runs ? AWAKE_IN_A_RUN_NS : AWAKE_BETWEEN_RUNS_NS)) continue;
    pool->sleepers++;
    syscall(SYS_futex, &pool->round, FUTEX_WAIT_PRIVATE, last, NULL);
    pool->sleepers--;
  }
  return round;
}

static unsigned start_round(Pool *pool) {
  unsigned round = ++pool->round;
  if (pool->sleepers) syscall(SYS_futex, &pool->round, FUTEX_WAKE_PRIVATE, INT_MAX);
  return round;
}

static void try_task(Pool *pool, int32_t number, unsigned round) {
  atomic_uint *claimed = &pool->workers[number].claimed_round;
  unsigned before = round - 1;
  if (*claimed != before || !atomic_compare_exchange_strong(claimed, &before, round)) return;
  Group group = {NULL, pool->size};
  this_thread->error = pool->error;
  if (pool->task(number, &group, pool->closure)) pool->has_failed = true;
  pool->unfinished--;
}

static void *work(void *argument) {
  Worker *worker = argument;
  Pool *pool = worker->pool;
  this_thread = &worker->thread;
  for (unsigned round = await_round(pool, 0); !pool->is_closed; round = await_round(pool, round)) {
    reclaim_workspaces(this_thread);
    try_task(pool, worker - pool->workers, round);
  }
  return NULL;
}

/* While another caller has the threads, or within a task, the whole loop is one task. */
int pool_launch(Task *task, void *closure, int wanted) {
  Pool *pool = this_thread->pool;
  if (!pool || atomic_exchange(&pool->is_taken, true)) return task(0, &(Group){NULL, 1}, closure);
  pool->task = task, pool->closure = closure, pool->error = this_thread->error;
  pool->has_failed = false;
  pool->unfinished = pool->size - 1;
  unsigned round = start_round(pool), spins = 0;
  int status = task(0, &(Group){NULL, pool->size}, closure);
  for (int32_t number = 1; number < pool->size; number++) try_task(pool, number, round);
  while (pool->unfinished) spin(&spins);
  status |= pool->has_failed;
  pool->is_taken = false;
  return status;
}

static Pool *pool_open(int32_t size) {
  size_t bytes = sizeof(Pool) + size * sizeof(Worker);
  Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->process = getpid(), pool->size = size;
  // Signals are for the program's own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (Worker *each = pool->workers + 1; each < pool->workers + size; each++) {
    each->pool = pool;
    each->is_started = !pthread_create(&each->handle, NULL, work, each);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

/* The threads start at the first run in each process, since a fork leaves them behind. */
Pool *pool_join(Pool *_Atomic *shared, int32_t size) {
  Pool *pool = *shared;
  if (size > 1 && (!pool || pool->process != getpid())) {
    Pool *opened = pool_open(size);
    if (atomic_compare_exchange_strong(shared, &pool, opened)) pool = opened;
    else pool_close(opened);
  }
  if (pool) pool->runs++;
  return pool;
}

void pool_leave(Pool *pool) {
  if (pool) pool->runs--;
}

void pool_close(Pool *pool) {
  if (!pool || pool->process != getpid()) return;
  pool->is_closed = true;
  start_round(pool);
  for (Worker *each = pool->workers; each < pool->workers + pool->size; each++) {
    if (each->is_started) pthread_join(each->handle, NULL);
    free_workspaces(&each->thread);
  }
  free(pool);
}
