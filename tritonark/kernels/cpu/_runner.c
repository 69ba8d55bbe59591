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
  int64_t overlaps; /* each program may start as soon as its namesake in the launch before it ends */
  int64_t count;
  int64_t arguments[];
} Launch;

#define FIRST(table) ((const Launch *)((table) + 1))
#define END(table) ((const Launch *)((table) + (table)[0]))
#define NEXT(launch) ((const Launch *)((launch)->arguments + (launch)->count))

enum { SPINS = 1 << 12 }; /* a few microseconds */

typedef struct {
  atomic_long value;
  char padding[56]; /* to a cache line */
} Line;

/* What the threads of one call share. */
typedef struct {
  const int64_t *table, *memories, *addresses;
  Line *finished; /* programs, counted through all the stages */
  Line *taken;    /* for each program, the last stage in which a thread took it */
} Call;

/* Launches whose programs need not wait for each other. */
typedef struct {
  const Launch *first, *end;
  int64_t *counters;
  long number;
} Stage;

/* Runs one program of each of the stage's launches, unless another thread has taken it. */
static void take(const Call *call, const Stage *stage, int program) {
  atomic_long *taken = &call->taken[program].value;
  long last = atomic_load_explicit(taken, memory_order_relaxed);
  if (last >= stage->number || !atomic_compare_exchange_strong(taken, &last, stage->number))
    return;
  int64_t *counters = stage->counters;
  for (const Launch *launch = stage->first; launch < stage->end; counters += launch->counters, launch = NEXT(launch)) {
    int64_t arguments[1 + launch->count];
    arguments[0] = (int64_t)counters;
    for (int64_t i = 0; i < launch->count; i++)
      arguments[1 + i] = launch->arguments[i] + call->addresses[call->memories[launch->arguments + i - call->table]];
    launch->kernel(arguments, program, launch->programs);
  }
  atomic_fetch_add_explicit(&call->finished->value, 1, memory_order_acq_rel);
}

/* A barrier at which threads stay awake, since a decode step meets hundreds and OpenMP's makes a system call at each.
   It waits for programs, not for threads, some of which may have no core. So one that has to wait long takes the
   programs that have not started, and then gives its core away to those that have. */
static void await_stage(const Call *call, const Stage *stage, int thread, long awaited) {
  const int64_t programs = stage->first->programs;
  for (long spins = 0; atomic_load_explicit(&call->finished->value, memory_order_acquire) < awaited; spins++)
    if (spins >= SPINS + programs)
      sched_yield();
    else if (spins >= SPINS)
      take(call, stage, (thread + spins) % programs);
}

static void run_share(const Call *call, int64_t *counters, int thread, int threads) {
  long awaited = 0;
  for (Stage stage = {.end = FIRST(call->table)}; stage.end < END(call->table);) {
    stage = (Stage){stage.end, stage.end, counters, stage.number + 1};
    const int64_t programs = stage.first->programs;
    do {
      counters += stage.end->counters;
      stage.end = NEXT(stage.end);
    } while (stage.end < END(call->table) && (stage.end->overlaps || (programs == 1 && stage.end->programs == 1)));
    for (int program = thread; program < programs; program += threads)
      take(call, &stage, program);
    if (stage.end < END(call->table))
      await_stage(call, &stage, thread, awaited += programs);
  }
}

/* Returns 1 if there is no memory for the counters. */
int tritonark_run(const int64_t *table, const int64_t *memories, const int64_t *addresses) {
  int64_t counters = 0, programs = 1;
  for (const Launch *launch = FIRST(table); launch < END(table); launch = NEXT(launch)) {
    counters += launch->counters;
    programs = launch->programs > programs ? launch->programs : programs;
  }
  Line *lines = calloc(1, (1 + programs) * sizeof(Line) + counters * sizeof(int64_t));
  if (!lines)
    return 1;
  const Call call = {table, memories, addresses, lines, lines + 1};
  int64_t *zeros = (int64_t *)(call.taken + programs);
  if (programs > 1) {
    /* The team is always PyTorch's whole one, since OpenMP ends and starts threads whenever its size changes. */
#pragma omp parallel
    run_share(&call, zeros, omp_get_thread_num(), omp_get_num_threads());
  } else {
    run_share(&call, zeros, 0, 1);
  }
  free(lines);
  return 0;
}
