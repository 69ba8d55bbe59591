/* Runs a plan's CPU launches in one OpenMP region. ../_native.py describes the three arrays. */

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  void (*kernel)(const int64_t *arguments, int32_t program, int32_t programs);
  int64_t programs;
  int64_t counters; /* the kernel's first argument points to this many zeros */
  int64_t overlaps; /* it may start while other threads finish the launch before it */
  int64_t count;
  int64_t arguments[];
} Launch;

#define FIRST(table) ((const Launch *)((table) + 1))
#define END(table) ((const Launch *)((table) + (table)[0]))
#define NEXT(launch) ((const Launch *)((launch)->arguments + (launch)->count))

enum { SPINS = 1 << 12 }; /* a few microseconds */

/* A barrier at which threads stay awake, since a decode step meets hundreds and OpenMP's makes a system call at each.
   One that has to wait long gives its core away, in case the thread that it waits for has none. */
static void meet(atomic_long *arrivals, long awaited) {
  atomic_fetch_add_explicit(arrivals, 1, memory_order_acq_rel);
  for (long spins = 0; atomic_load_explicit(arrivals, memory_order_acquire) < awaited; spins++)
    if (spins > SPINS)
      sched_yield();
}

static void run_share(const int64_t *table, const int64_t *memories, const int64_t *addresses, int64_t *counters,
                      atomic_long *arrivals, int thread, int threads) {
  long awaited = 0;
  const Launch *before = NULL;
  for (const Launch *launch = FIRST(table); launch < END(table); before = launch, launch = NEXT(launch)) {
    if (threads > 1 && before && !launch->overlaps && (before->programs > 1 || launch->programs > 1))
      meet(arrivals, awaited += threads);
    int64_t arguments[1 + launch->count];
    arguments[0] = (int64_t)counters;
    for (int64_t i = 0; i < launch->count; i++)
      arguments[1 + i] = launch->arguments[i] + addresses[memories[launch->arguments + i - table]];
    for (int program = thread; program < launch->programs; program += threads)
      launch->kernel(arguments, program, launch->programs);
    counters += launch->counters;
  }
}

/* Returns 1 if there is no memory for the counters. */
int tritonark_run(const int64_t *table, const int64_t *memories, const int64_t *addresses) {
  int64_t total = 0;
  int is_parallel = 0;
  for (const Launch *launch = FIRST(table); launch < END(table); launch = NEXT(launch)) {
    total += launch->counters;
    is_parallel |= launch->programs > 1;
  }
  int64_t *counters = calloc(total, sizeof *counters);
  if (!counters)
    return 1;
  _Alignas(64) atomic_long arrivals = 0;
  if (is_parallel) {
    /* The team is always PyTorch's whole one, since OpenMP ends and starts threads whenever its size changes. */
#pragma omp parallel
    run_share(table, memories, addresses, counters, &arrivals, omp_get_thread_num(), omp_get_num_threads());
  } else {
    run_share(table, memories, addresses, counters, &arrivals, 0, 1);
  }
  free(counters);
  return 0;
}
