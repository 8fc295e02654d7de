/* libcnmem through the driver alone. Usage: cnmem gpu|none */
#include <cnmem.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/wait.h>

#include "../../ebbflow-c/tests/driver.h"

#define GIVES(status, call) CHECK((call) == CNMEM_STATUS_##status)

static Stream streams[2];
static unsigned kind;

static void init(size_t size, size_t *reserves, unsigned flags) {
  const cnmemDevice_t device = {0, size, 2, streams, reserves};
  OK(cnmemInit(1, &device, kind | flags));
}

static int figures_are(Stream stream, size_t free_bytes, size_t total_bytes) {
  size_t free, total;
  OK(cnmemMemGetInfo(&free, &total, stream));
  return free == free_bytes && total == total_bytes;
}

static void *take(size_t size, Stream stream) {
  void *block;
  OK(cnmemMalloc(&block, size, stream));
  CHECK(block && (uintptr_t)block % 512 == 0);
  return block;
}

static void nothing_works_uninitialised(void) {
  GIVES(NOT_INITIALIZED, cnmemFinalize());
  GIVES(NOT_INITIALIZED, cnmemRetain());
  GIVES(NOT_INITIALIZED, cnmemRelease());
  GIVES(NOT_INITIALIZED, cnmemRegisterStream(NULL));
  GIVES(NOT_INITIALIZED, cnmemMalloc(NULL, 0, NULL));
  GIVES(NOT_INITIALIZED, cnmemFree(NULL, NULL));
  GIVES(NOT_INITIALIZED, cnmemMemGetInfo(NULL, NULL, NULL));
  GIVES(NOT_INITIALIZED, cnmemPrintMemoryState(NULL, NULL));
  OK(strcmp(cnmemGetErrorString(CNMEM_STATUS_OUT_OF_MEMORY), "CNMEM_STATUS_OUT_OF_MEMORY"));
}

static void a_failed_init_keeps_nothing(void) {
  size_t free, total, too_much[] = {4096, 512};
  CU(cuMemGetInfo_v2, &free, &total);
  const cnmemDevice_t good = {0, 4096, 0, NULL, NULL}, greedy = {0, 4096, 2, streams, too_much};
  const cnmemDevice_t bad[] = {{0, total, 0, NULL, NULL}, {-1, 1, 0, NULL, NULL}, {0, 1, 1, NULL, NULL}};
  GIVES(INVALID_ARGUMENT, cnmemInit(0, &good, kind));
  GIVES(INVALID_ARGUMENT, cnmemInit(1, NULL, kind));
  for (int i = 0; i < 3; i++) GIVES(INVALID_ARGUMENT, cnmemInit(1, &bad[i], kind));
  GIVES(INVALID_ARGUMENT, cnmemInit(2, (cnmemDevice_t[]){good, bad[1]}, kind));
  GIVES(OUT_OF_MEMORY, cnmemInit(1, &greedy, kind | CNMEM_FLAGS_CANNOT_GROW));
  nothing_works_uninitialised();
  init(1, NULL, 0);
  CHECK(figures_are(NULL, 512, 512));
}

static void figures_are_exact(void) {
  size_t reserves[] = {1000001, 0};
  init(2 * MIB, reserves, 0);
  CHECK(reserves[0] == 1000448 && figures_are(streams[0], 1000448, 1000448) && figures_are(streams[1], 0, 0));
  void *own = take(1, streams[0]), *drawn = take(513, streams[1]);
  CHECK(figures_are(streams[0], 1000448 - 512, 1000448) && figures_are(streams[1], 0, 1024));
  OK(cnmemFree(own, streams[0]));
  OK(cnmemFree(drawn, streams[1]));
  CHECK(figures_are(streams[1], 1024, 1024) && figures_are(NULL, 2 * MIB - 1001472, 2 * MIB));
  take(2 * MIB + 1, NULL);
  CHECK(figures_are(NULL, 2 * MIB - 1001472, 4 * MIB + 512));

  char text[2000] = "";
  FILE *file = fmemopen(text, sizeof text - 1, "w");
  OK(cnmemPrintMemoryState(file, streams[1]));
  fclose(file);
  CHECK(strstr(text, "used=0B, free=1024B") && strstr(text, "[root]") > strstr(text, "[child]"));
}

static void bad_calls_change_nothing(void) {
  const Stream late = new_stream(BLOCKING);
  void *out = &out;
  init(4096, NULL, CNMEM_FLAGS_CANNOT_GROW);
  OK(cnmemMalloc(NULL, 0, NULL));
  OK(cnmemMalloc(&out, 0, NULL));
  OK(cnmemFree(out, NULL));
  GIVES(INVALID_ARGUMENT, cnmemMalloc(NULL, 1, NULL));
  GIVES(INVALID_ARGUMENT, cnmemMalloc(&out, 1, late));
  GIVES(INVALID_ARGUMENT, cnmemRegisterStream(NULL));
  GIVES(OUT_OF_MEMORY, cnmemMalloc(&out, SIZE_MAX - 3, NULL));
  GIVES(OUT_OF_MEMORY, cnmemMalloc(&out, (size_t)1 << 63, NULL));
  OK(cnmemRegisterStream(late));
  char *block = take(1024, late);
  OK(cnmemRegisterStream(late));
  GIVES(INVALID_ARGUMENT, cnmemFree(block, streams[0]));
  GIVES(INVALID_ARGUMENT, cnmemFree(block + 512, late));
  OK(cnmemFree(block, late));
  GIVES(INVALID_ARGUMENT, cnmemFree(block, late));
  CHECK(figures_are(late, 1024, 1024) && figures_are(NULL, 3072, 4096));
  /* A dead stream can still be stolen from. */
  CU(cuStreamDestroy_v2, late);
  take(4096, NULL);
  CHECK(figures_are(NULL, 0, 4096));
}

/* Frees all the memory with a slow write still queued, and checks that the next owner's write comes after it. */
static void hand_over(Stream from, Stream freed_on, Stream to) {
  void *block = take(4096, from);
  delay(from);
  CU(cuMemsetD8Async, block, 1, 4096, from);
  OK(cnmemFree(block, freed_on));
  CHECK(take(4096, to) == block);
  CU(cuMemsetD8Async, block, 2, 4096, to);
  CU(cuCtxSynchronize);
  CHECK(gpu_has(block, 4096, 2, to));
  OK(cnmemFree(block, to));
}

static void memory_changes_streams_only_after_its_work(void) {
  init(4096, NULL, CNMEM_FLAGS_CANNOT_GROW);
  hand_over(NULL, NULL, streams[0]);
  hand_over(streams[0], streams[0], NULL);
  hand_over(NULL, NULL, streams[1]);
  hand_over(streams[1], streams[1], streams[0]);
  hand_over(streams[1], NULL, streams[0]);
}

/* The driver may give a new stream the handle of a dead one, whose work is still running. */
static void a_reused_handle_inherits_only_idle_memory(void) {
  init(8192, NULL, 0);
  for (int through_init = 0; through_init < 2; through_init++) {
    Stream stream = new_stream(NON_BLOCKING);
    OK(cnmemRegisterStream(stream));
    void *block = take(4096, stream);
    delay(stream);
    CU(cuMemsetD8Async, block, 1, 4096, stream);
    OK(cnmemFree(block, stream));
    CU(cuStreamDestroy_v2, stream);

    stream = new_stream(NON_BLOCKING);
    OK(through_init ? cnmemInit(1, &(cnmemDevice_t){0, 4096, 1, &stream, NULL}, kind) : cnmemRegisterStream(stream));
    block = take(4096, stream);
    CU(cuMemsetD8Async, block, 2, 4096, stream);
    CU(cuStreamSynchronize, stream);
    CU(cuCtxSynchronize);
    CHECK(gpu_has(block, 4096, 2, stream));
    CU(cuStreamDestroy_v2, stream);
  }
  OK(cnmemRelease());
}

static void stealing_takes_only_what_it_needs(void) {
  size_t reserves[] = {2048, 1024};
  void *out;
  init(4096, reserves, CNMEM_FLAGS_CANNOT_GROW);
  char *edge = take(512, streams[0]), *middle = take(1536, streams[1]);
  CHECK(middle == edge + 512 && figures_are(streams[0], 0, 512) && figures_are(streams[1], 1024, 2560));
  GIVES(OUT_OF_MEMORY, cnmemMalloc(&out, 2560, NULL));
  CHECK(take(2048, NULL) == edge + 2048 && figures_are(NULL, 0, 4096) && figures_are(streams[1], 0, 1536));
  OK(cnmemFinalize());

  init(4096, reserves, CNMEM_FLAGS_CANNOT_GROW | CNMEM_FLAGS_CANNOT_STEAL);
  GIVES(OUT_OF_MEMORY, cnmemMalloc(&out, 2048, streams[1]));
  CHECK(out == NULL && figures_are(streams[0], 2048, 2048));
}

static void references_are_counted(void) {
  init(4096, NULL, 0);
  void *block = take(512, NULL);
  init(8192, NULL, 0);
  OK(cnmemRetain());
  OK(cnmemFinalize());
  OK(cnmemRelease());
  CHECK(figures_are(NULL, 3584, 4096));
  OK(cnmemFree(block, NULL));
}

static void *churn(void *index) {
  const Stream stream = streams[(uintptr_t)index % 2];
  for (int round = 0; round < 50; round++) {
    void *blocks[4];
    for (int i = 0; i < 4; i++) blocks[i] = take(1024, stream);
    for (int i = 0; i < 4; i++) OK(cnmemFree(blocks[i], stream));
  }
  return NULL;
}

static void threads_with_no_context_share_a_full_pool(void) {
  pthread_t threads[8];
  init(8 * 4096, NULL, CNMEM_FLAGS_CANNOT_GROW);
  for (uintptr_t i = 0; i < 8; i++) OK(pthread_create(&threads[i], NULL, churn, (void *)i));
  for (int i = 0; i < 8; i++) OK(pthread_join(threads[i], NULL));
  take(8 * 4096, NULL);
}

static void the_current_gpu_picks_the_pool(void) {
  const cnmemDevice_t second = {1, 2048, 0, NULL, NULL};
  void *before, *after, *out;
  int count;
  init(4096, NULL, 0);
  CU(cuDeviceGetCount, &count);
  if (count < 2) {
    puts("skipped: a second GPU");
    return;
  }
  use_gpu(1);
  GIVES(INVALID_ARGUMENT, cnmemMalloc(&out, 1, NULL));
  use_gpu(0);
  CU(cuCtxGetCurrent, &before);
  OK(cnmemInit(1, &second, kind));
  CU(cuCtxGetCurrent, &after);
  CHECK(before == after && figures_are(NULL, 4096, 4096));
  use_gpu(1);
  CHECK(figures_are(NULL, 2048, 2048));
  use_gpu(0);
  OK(cnmemRelease());
}

static void a_forked_child_cannot_free(void) {
  int status;
  init(4096, NULL, 0);
  void *block = take(512, NULL);
  if (fork() == 0) {
    GIVES(CUDA_ERROR, cnmemFree(block, NULL));
    GIVES(CUDA_ERROR, cnmemFinalize());
    _Exit(0);
  }
  CHECK(wait(&status) > 0 && status == 0);
}

static void finalizing_gives_everything_back(unsigned flags) {
  size_t before, after, total, too_much[] = {8 * MIB, 512};
  CU(cuMemGetInfo_v2, &before, &total);
  const cnmemDevice_t greedy = {0, 8 * MIB, 2, streams, too_much};
  GIVES(OUT_OF_MEMORY, cnmemInit(1, &greedy, flags | CNMEM_FLAGS_CANNOT_GROW));
  init(4096, NULL, flags);
  take(4 * MIB, streams[0]);
  OK(cnmemFree(take(4 * MIB, streams[1]), streams[1]));
  OK(cnmemFinalize());
  CU(cuMemGetInfo_v2, &after, &total);
  CHECK(after == before);
}

void ebbflow_standin_fail(uint64_t, int);
int ebbflow_standin_cancel_failure(void);

/* Fails each driver call in turn, from the start to a steal. */
static void a_failing_driver_loses_no_memory(void) {
  if (!dlsym(dlopen("libcuda.so.1", RTLD_NOW), "ebbflow_standin_fail")) {
    puts("skipped: failing calls need the stand-in driver");
    return;
  }
  size_t before, after, total, reserves[] = {4096, 0};
  const cnmemDevice_t device = {0, 4096, 2, streams, reserves};
  CU(cuMemGetInfo_v2, &before, &total);
  for (int skip = 0, is_past_the_end = 0; !is_past_the_end; skip++) {
    void *block = NULL;
    DRIVER(ebbflow_standin_fail)(skip, 999);
    const cnmemStatus_t started = cnmemInit(1, &device, CNMEM_FLAGS_CANNOT_GROW);
    const cnmemStatus_t status = started ? started : cnmemMalloc(&block, 4096, streams[1]);
    is_past_the_end = DRIVER(ebbflow_standin_cancel_failure)();
    CHECK(status == (block ? CNMEM_STATUS_SUCCESS : CNMEM_STATUS_CUDA_ERROR));
    if (!started && !block) take(4096, streams[1]);
    if (!started) OK(cnmemFinalize());
    CU(cuMemGetInfo_v2, &after, &total);
    CHECK(after == before);
  }
}

static void release_at_exit(void) { OK(cnmemRelease()); }

int main(int count, char **arguments) {
  void (*const tests[])(void) = {
      a_failed_init_keeps_nothing,
      figures_are_exact,
      bad_calls_change_nothing,
      memory_changes_streams_only_after_its_work,
      a_reused_handle_inherits_only_idle_memory,
      stealing_takes_only_what_it_needs,
      references_are_counted,
      threads_with_no_context_share_a_full_pool,
      the_current_gpu_picks_the_pool,
      a_forked_child_cannot_free,
  };
  CHECK(count == 2);
  if (strcmp(arguments[1], "none") == 0) {
    GIVES(CUDA_ERROR, cnmemInit(1, &(cnmemDevice_t){0, 4096, 0, NULL, NULL}, 0));
    nothing_works_uninitialised();
    return 0;
  }
  atexit(release_at_exit);
  use_gpu(0);
  streams[0] = new_stream(BLOCKING);
  streams[1] = new_stream(NON_BLOCKING);
  /* The driver caches managed pages that have been touched, so this comes before any are. */
  finalizing_gives_everything_back(CNMEM_FLAGS_DEFAULT);
  finalizing_gives_everything_back(CNMEM_FLAGS_MANAGED);
  a_failing_driver_loses_no_memory();
  for (kind = CNMEM_FLAGS_DEFAULT; kind <= CNMEM_FLAGS_MANAGED; kind += CNMEM_FLAGS_MANAGED) {
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
      tests[i]();
      OK(cnmemFinalize());
      nothing_works_uninitialised();
    }
  }
  kind = CNMEM_FLAGS_DEFAULT;
  init(4096, NULL, 0);
  return 0;
}
