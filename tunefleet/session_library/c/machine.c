/* What the CPU can run, and how much of it this process may use. */
#include <sched.h>
#include <time.h>

#include "executor.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has(const Feature *feature) {
  unsigned given[4] = {0}, saved = 0, high;
  __get_cpuid(1, &given[0], &given[1], &given[2], &given[3]);
  if (given[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return __get_cpuid_count(feature->leaf, feature->subleaf, &given[0], &given[1], &given[2], &given[3]) &&
         given[feature->reg] >> feature->bit & 1 && !(feature->saved_state & ~saved);
}
#else
#include <sys/auxv.h>

static bool has(const Feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
#endif

int check_features(void) {
  char lacking[700] = "";
  for (const Feature *each = program.features; each->name; each++)
    if (!has(each)) strcat(strcat(lacking, *lacking ? ", " : ""), each->name);
  if (!*lacking) return 0;
  return fail(TUNEFLEET_CANNOT_LOAD,
              "the model uses instructions that this CPU lacks (%s); tune it on this CPU, or with "
              "an --isa that this CPU has", lacking);
}

/* Those that it may run on, and no more than its container's share of their time comes to. */
int32_t usable_cpus(void) {
  cpu_set_t allowed;
  long count = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                              : CPU_COUNT(&allowed);
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit) {
    double quota, period;
    if (fscanf(limit, "%lf %lf", &quota, &period) == 2 && quota / period < count) count = quota / period;
    fclose(limit);
  }
  return count < 1 ? 1 : count;
}

int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}
