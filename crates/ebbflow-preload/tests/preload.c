/* A program that is linked with the driver, under `ebbflow run --preload --limit 64MiB`. Its argument names a case. */
#include <ebbflow.h>
#include <pthread.h>
#include <sys/wait.h>

#include "calls.h"

typedef __typeof__(cuMemAlloc_v2) *Alloc;
typedef __typeof__(cuMemFree_v2) *Free;

static ebbflow_stats stats(void) {
  ebbflow_pool *pool;
  OK(ebbflow_default_pool(0, &pool));
  const ebbflow_stats stats = stats_of(pool);
  ebbflow_pool_release(pool);
  return stats;
}

static void *allocated(size_t bytes) {
  void *block;
  OK(cuMemAlloc_v2(&block, bytes));
  return block;
}

static void check_served(Alloc alloc, Free release) {
  void *block;
  OK(alloc(&block, 3 * MIB));
  CHECK(stats().live_bytes == 3 * MIB);
  OK(cuMemsetD8Async(block, 7, 3 * MIB, NULL));
  CHECK(gpu_has(block, 3 * MIB, 7, NULL));
  OK(release(block));
  CHECK(stats().live_bytes == 0);
}

static void routes(void) {
  check_served(cuMemAlloc_v2, cuMemFree_v2);
  check_served(DRIVER(cuMemAlloc_v2), DRIVER(cuMemFree_v2));
  void *alloc, *release, *resolver;
  OK(DRIVER(cuGetProcAddress)("cuMemAlloc", &alloc, 11030, 0));
  OK(DRIVER(cuGetProcAddress)("cuMemFree", &release, 11030, 0));
  check_served(alloc, release);

  /* The runtime asks the resolver for the resolver. */
  OK(DRIVER(cuGetProcAddress_v2)("cuGetProcAddress", &resolver, 11030, 0, NULL));
  CHECK(resolver == cuGetProcAddress);
  OK(DRIVER(cuGetProcAddress_v2)("cuGetProcAddress", &resolver, 13000, 0, NULL));
  __typeof__(cuGetProcAddress_v2) *resolve = resolver;
  OK(resolve("cuMemAlloc", &alloc, 13000, PER_THREAD_FLAG, NULL));
  OK(resolve("cuMemFree", &release, 13000, PER_THREAD_FLAG, NULL));
  check_served(alloc, release);
  OK(resolve("cuMemAllocAsync", &alloc, 12000, PER_THREAD_FLAG, NULL));
  CHECK(alloc == cuMemAllocAsync_ptsz);
  OK(resolve("cuMemAllocAsync", &alloc, 12000, 0, NULL));
  CHECK(alloc == cuMemAllocAsync);
  OK(resolve("cuMemAlloc", &alloc, 2000, 0, NULL));
  CHECK(((Alloc)alloc)(&release, 1) == NOT_SUPPORTED);
  int status;
  OK(resolve("cuNothing", &alloc, 13000, 0, &status));
  CHECK(!alloc && status == 1);
}

static void finish_late(void *is_done) {
  nap(NULL);
  *(int *)is_done = 1;
}

static void plain(void) {
  Stream streams[] = {new_stream(NON_BLOCKING), new_stream(NON_BLOCKING)};
  void *block, *context;
  /* The stand-in reports it if a block reaches one stream while the other still writes to it. */
  for (int i = 0; i < 6; i++) {
    int is_done = 0;
    block = allocated(40 * MIB);
    OK(cuMemsetD8Async(block, i, 40 * MIB, streams[i % 2]));
    OK(cuLaunchHostFunc(streams[i % 2], finish_late, &is_done));
    CHECK(cuMemFree_v2((char *)block + 512) == INVALID_VALUE);
    OK(cuMemFree_v2(block));
    CHECK(is_done);
  }
  CHECK(cuMemAlloc_v2(&block, 0) == INVALID_VALUE && cuMemAlloc_v2(NULL, 1) == INVALID_VALUE);
  CHECK(cuMemAlloc_v2(&block, 65 * MIB) == OUT_OF_MEMORY && cuMemAlloc_v2(&block, SIZE_MAX) == OUT_OF_MEMORY);
  OK(cuMemFree_v2(NULL));

  size_t pitch, free_bytes, total;
  CHECK(cuMemAllocPitch_v2(&block, &pitch, 1000, 1024, 3) == INVALID_VALUE);
  OK(cuMemAllocPitch_v2(&block, &pitch, 1000, 8192, 4));
  CHECK(pitch == 1024 && stats().live_bytes == 8 * MIB && stats().held_bytes >= 40 * MIB);
  OK(cuMemGetInfo_v2(&free_bytes, &total));
  CHECK(free_bytes == 56 * MIB && total == 64 * MIB);
  OK(cuMemFree_v2(block));

  /* Managed memory and other contexts are the driver's. */
  OK(cuMemAllocManaged(&block, 100 * MIB, 1));
  OK(cuMemFree_v2(block));
  OK(cuCtxCreate_v2(&context, 0, 0));
  allocated(100 * MIB);
  OK(cuCtxDestroy_v2(context));
  OK(cuCtxSetCurrent(NULL));
  CHECK(cuMemAlloc_v2(&block, 1) == INVALID_CONTEXT && stats().live_bytes == 0);
}

static void ordered(void) {
  void *block;
  for (int i = 0; i < 8; i++) {
    Stream stream = new_stream(NON_BLOCKING);
    OK(cuMemAllocAsync(&block, 40 * MIB, stream));
    OK(cuMemsetD8Async(block, i, 40 * MIB, stream));
    OK(i % 2 ? cuMemFreeAsync(block, stream) : cuMemFree_v2(block));
    OK(cuStreamDestroy_v2(stream));

    OK(cuMemAllocAsync_ptsz(&block, 40 * MIB, NULL));
    OK(cuMemsetD8Async(block, i, 40 * MIB, PER_THREAD));
    OK(cuMemFreeAsync_ptsz(block, NULL));
  }
  OK(cuMemFreeAsync(allocated(40 * MIB), NULL));
  CHECK(stats().allocations == 17 && stats().live_bytes == 0 && reached_driver == 0);
}

static volatile int may_go_on, gave_up;

static void wait_to_go_on(void *unused) {
  for (int i = 0; i < 1000 && !may_go_on; i++) usleep(10000);
  gave_up = !may_go_on, (void)unused;
}

/* The stream that frees a block may reuse it at once, and waits for no other. */
static void handed_over(void) {
  Stream producer = new_stream(NON_BLOCKING), consumer = new_stream(NON_BLOCKING);
  void *block, *event;
  OK(cuLaunchHostFunc(new_stream(NON_BLOCKING), wait_to_go_on, NULL));
  OK(cuMemAllocAsync(&block, 40 * MIB, producer));
  OK(cuMemsetD8Async(block, 1, 40 * MIB, producer));
  OK(cuEventCreate(&event, 2) || cuEventRecord(event, producer) || cuStreamWaitEvent(consumer, event, 0));
  OK(cuMemFreeAsync(block, consumer));
  OK(cuMemAllocAsync(&block, 40 * MIB, consumer));
  OK(cuMemsetD8Async(block, 2, 40 * MIB, consumer));
  OK(cuStreamSynchronize(consumer));
  CHECK(!gave_up && stats().stream_waits == 0);
  may_go_on = 1;
  OK(cuCtxSynchronize());
}

static void another_gpus_stream(void) {
  Stream stream = new_stream(NON_BLOCKING);
  void *block;
  use_gpu(1);
  OK(cuMemAllocAsync(&block, 8 * MIB, stream));
  CHECK(stats().live_bytes == 8 * MIB);
  OK(cuMemFreeAsync(block, stream));
  CHECK(stats().live_bytes == 0 && reached_driver == 0);
}

/* As when a library makes its state at first use. */
static void in_a_tag(void) {
  ebbflow_pool *pool;
  ebbflow_tag_scope *scope;
  OK(ebbflow_default_pool(0, &pool) || ebbflow_tag_begin("cache", EBBFLOW_DISCARD, &scope));
  filled(pool, MIB, 1, NULL);
  void *state = allocated(4096);
  ebbflow_tag_end(scope);
  OK(cuMemsetD8Async(state, 7, 4096, NULL));
  OK(ebbflow_pool_sleep(pool, "cache"));
  CHECK(gpu_has(state, 4096, 7, NULL));
}

/* The card has as much memory as the limit. */
static void full_card(void) {
  void *first = allocated(20 * MIB), *block, *graph;
  while (cuMemAlloc_v2(&block, 2 * MIB) == 0) continue;
  Stream stream = new_stream(NON_BLOCKING);
  OK(cuStreamBeginCapture_v2(stream, 2));
  OK(cuMemFree_v2(first));
  OK(cuStreamEndCapture(stream, &graph));
  allocated(20 * MIB);
}

static uint64_t figure(void *pool, int attribute) {
  uint64_t value;
  OK(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

static void pools(void) {
  void *pool, *block, *other;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(cuMemAllocFromPoolAsync(&block, 8 * MIB, pool, NULL));
  CHECK(figure(pool, USED) == 8 * MIB && figure(pool, RESERVED) == 8 * MIB);
  OK(cuMemFreeAsync(block, NULL));
  CHECK(figure(pool, USED) == 0 && figure(pool, USED_PEAK) == 8 * MIB);
  OK(cuMemPoolSetAttribute(pool, USED_PEAK, &(uint64_t){0}));
  OK(cuMemPoolTrimTo(pool, 64 * MIB));
  CHECK(figure(pool, USED_PEAK) == 0 && stats().held_bytes > 0);
  OK(cuMemPoolTrimTo(pool, 0));
  CHECK(stats().held_bytes == 0);

  OK(cuMemPoolCreate(&pool, &(PoolProperties){.kind = 1, .location = 1, .most = 10 * MIB}));
  OK(cuMemAllocFromPoolAsync(&block, 8 * MIB, pool, NULL));
  CHECK(cuMemAllocFromPoolAsync(&other, 8 * MIB, pool, NULL) == OUT_OF_MEMORY);
  OK(cuMemPoolDestroy(pool));
  OK(cuMemFreeAsync(block, NULL));
  CHECK(reached_driver == 0);

  /* Exportable, host and managed. */
  const PoolProperties left_alone[] = {
      {.kind = 1, .location = 1, .handle_types = 1}, {.kind = 1, .location = 3}, {.kind = 2, .location = 1}};
  for (int i = 0; i < 3; i++) {
    OK(cuMemPoolCreate(&pool, &left_alone[i]));
    OK(cuMemAllocFromPoolAsync(&block, MIB, pool, NULL));
    OK(cuMemFreeAsync(block, NULL));
    OK(cuMemPoolDestroy(pool));
  }
  CHECK(reached_driver == 6 && stats().live_bytes == 0);
}

static void captures(void) {
  Stream capturing = new_stream(NON_BLOCKING), other = new_stream(NON_BLOCKING);
  void *older = allocated(MIB), *block, *graph;
  OK(cuStreamBeginCapture_v2(capturing, 0));
  OK(cuMemAllocAsync(&block, MIB, capturing));
  OK(cuMemFreeAsync(block, capturing));
  CHECK(reached_driver == 2 && cuMemFreeAsync(older, capturing) == INVALID_VALUE);
  /* Outside a capture, this free would fence all streams. */
  OK(cuMemAllocAsync(&block, 20 * MIB, other));
  OK(cuMemFree_v2(block));
  OK(cuMemAllocAsync(&block, 20 * MIB, other));
  OK(cuMemFreeAsync(block, other));
  OK(cuStreamEndCapture(capturing, &graph));
  OK(cuGraphDestroy(graph));

  /* The capture's mode forbids both calls, as it does with no pool. */
  OK(cuStreamBeginCapture_v2(capturing, 0));
  CHECK(cuMemAlloc_v2(&block, MIB) == CAPTURE_UNSUPPORTED && cuMemFree_v2(older) == CAPTURE_UNSUPPORTED);
  CHECK(cuStreamEndCapture(capturing, &graph) == CAPTURE_INVALIDATED);
  OK(cuMemFree_v2(older));
  CHECK(cuStreamBeginCapture_v2(NULL, 0) == CAPTURE_UNSUPPORTED);
  OK(cuStreamBeginCapture_v2(capturing, 0));
  OK(cuStreamDestroy_v2(capturing));
  check_served(cuMemAlloc_v2, cuMemFree_v2);
}

static void pointers(void) {
  allocated(1000);
  char *block = allocated(5000);
  void *start, *context, *owner;
  size_t bytes;
  OK(cuMemGetAddressRange_v2(&start, &bytes, block + 4999));
  CHECK(start == block && bytes == 5000);
  start = NULL, bytes = 0;
  OK(cuPointerGetAttributes(2, (int[]){11, 12}, (void *[]){&start, &bytes}, block + 1));
  CHECK(start == block && bytes == 5000);
  OK(cuCtxGetCurrent(&context));
  OK(cuPointerGetAttribute(&owner, 1, block));
  CHECK(owner == context && cuMemRetainAllocationHandle(&(uint64_t){0}, block) == INVALID_VALUE);
}

static int is_active(int device) {
  int active;
  OK(cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active));
  return active;
}

/* The stand-in reports a fill of memory that is not open to the device. */
static void fill_from_peer(int by_pool) {
  void *block = allocated(4 * MIB), *owner, *pool;
  OK(cuCtxGetCurrent(&owner));
  use_gpu(1);
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(by_pool ? cuMemPoolSetAccess(pool, (int[]){1, 1, 3}, 1) : cuCtxEnablePeerAccess(owner, 0));
  OK(cuMemsetD8Async(block, 9, 4 * MIB, NULL));
  CHECK(gpu_has(block, 4 * MIB, 9, NULL));
  OK(cuMemFree_v2(block));
  use_gpu(0);
  block = allocated(MIB);
  /* This free leaves a fence that has an event on the peer. */
  OK(cuMemFree_v2(allocated(MIB)));
  OK(cuDevicePrimaryCtxReset_v2(1));
  OK(cuMemFree_v2(block));
  check_served(cuMemAlloc_v2, cuMemFree_v2);
  CHECK(!is_active(1));
}

static void peers(void) { fill_from_peer(0); }
static void pool_peers(void) { fill_from_peer(1); }

static volatile int is_done_resetting;

static void *allocate_until_done(void *unused) {
  use_gpu(0);
  while (!is_done_resetting) OK(cuMemFree_v2(allocated(40 * MIB)));
  return unused;
}

/* The stand-in reports the use of an event that went with its context. */
static void peer_resets(void) {
  pthread_t thread;
  fill_from_peer(0);
  OK(pthread_create(&thread, NULL, allocate_until_done, NULL));
  for (int i = 0; i < 200; i++) {
    use_gpu(1);
    usleep(500);
    OK(cuDevicePrimaryCtxReset_v2(1));
  }
  is_done_resetting = 1;
  OK(pthread_join(thread, NULL));
}

/* Ends the context three times over, each with most of the limit allocated and with fences outstanding. */
static void outlive(int (*end)(int)) {
  for (int i = 0; i < 3; i++) {
    void *block = allocated(40 * MIB);
    CHECK(stats().live_bytes == 40 * MIB);
    OK(cuMemsetD8Async(block, i, 40 * MIB, NULL));
    CHECK(gpu_has(block, 4096, i, NULL) && cuMemAlloc_v2(&block, 30 * MIB) == OUT_OF_MEMORY);
    Stream stream = new_stream(NON_BLOCKING);
    OK(cuMemAllocAsync(&block, 8 * MIB, stream));
    OK(cuMemsetD8Async(block, i, 8 * MIB, stream));
    OK(cuMemFreeAsync(block, stream));
    OK(end(0));
    /* Long enough for the thread of `idle_after`. */
    nap(NULL);
    CHECK(end == cuDevicePrimaryCtxReset_v2 ? stats().held_bytes == 0 && !is_active(0) : stats().held_bytes > 0);
    use_gpu(0);
  }
  check_served(cuMemAlloc_v2, cuMemFree_v2);
  CHECK(stats().allocations == 7 && reached_driver == 0);
}

static void reset(void) {
  /* One that comes before any allocation costs nothing. */
  OK(cuDevicePrimaryCtxReset_v2(0));
  CHECK(cuDevicePrimaryCtxReset_v2(-1) && cuDevicePrimaryCtxReset_v2(9));
  use_gpu(0);
  outlive(cuDevicePrimaryCtxReset_v2);
}

static void unseen_reset(void) { outlive(reset_with_no_hook); }

static int release_twice(int device) {
  use_gpu(device);
  OK(cuDevicePrimaryCtxRelease_v2(device));
  CHECK(is_active(0) && stats().live_bytes == 40 * MIB);
  return cuDevicePrimaryCtxRelease_v2(device) || is_active(0);
}

static void last_release(void) {
  outlive(release_twice);
  allocated(40 * MIB);
  OK(release_twice(0));
  CHECK(stats().live_bytes == 0 && !is_active(0));
  OK(cuDevicePrimaryCtxReset_v2(0));
  CHECK(stats().held_bytes == 0 && !is_active(0));
}

/* Under `idle_after` or `max_idle`. */
static void idle_after_last_release(void) {
  allocated(40 * MIB);
  OK(release_twice(0));
  for (int i = 0; i < 1000 && stats().held_bytes > 0; i++) usleep(10000);
  CHECK(stats().held_bytes == 0 && !is_active(0));
}

/* A caller of ebbflow.h needs the context, so the program's release is not the last. */
static void release_beside_c(void) {
  ebbflow_pool *pool;
  OK(ebbflow_default_pool(0, &pool));
  void *block = filled(pool, MIB, 3, NULL);
  OK(cuDevicePrimaryCtxRelease_v2(0));
  CHECK(is_active(0) && device_has(pool, block, MIB, 3, NULL));
}

/* Stream-ordered memory outlasts a reset. A chunk does not, and then the pool has to be given up. */
static void reset_with_survivor(void) {
  void *survivor;
  OK(cuMemAllocAsync(&survivor, 20 * MIB, NULL));
  OK(cuMemsetD8Async(survivor, 6, 20 * MIB, NULL));
  OK(cuDevicePrimaryCtxReset_v2(0));
  use_gpu(0);
  void *block = allocated(MIB);
  OK(cuMemsetD8Async(block, 2, MIB, NULL));
  CHECK(gpu_has(block, MIB, 2, NULL));
  const int has_pages = !strstr(getenv("EBBFLOW_CONF"), "mode=chunks");
  CHECK(stats().live_bytes == (has_pages ? 21 : 20) * MIB && (!has_pages || gpu_has(survivor, 20 * MIB, 6, NULL)));
  OK(cuMemFreeAsync(survivor, NULL));
  OK(cuMemFree_v2(block));
}

/* What ebbflow.h makes for itself goes with the context too: pinning, and the kernel for wide fills. */
static void reset_beside_c(void) {
  ebbflow_pool *pool;
  OK(ebbflow_default_pool(0, &pool));
  ebbflow_host_pool *host;
  OK(ebbflow_default_host_pool(1, &host));
  for (int i = 0; i < 2; i++) {
    void *block = filled(pool, 16 * MIB, i, NULL), *pinned;
    OK(ebbflow_host_alloc(host, MIB, &pinned));
    OK(ebbflow_fill(pool, block, 512, &(uint64_t){0x0102030405060708}, 8, NULL));
    CHECK(device_has(pool, (char *)block + 4096, 12 * MIB, i, NULL));
    OK(ebbflow_free(pool, block, NULL));
    OK(cuDevicePrimaryCtxReset_v2(0));
    use_gpu(0);
    OK(ebbflow_host_free(host, pinned));
    OK(ebbflow_host_pool_trim(host, &(uint64_t){0}));
  }
  check_served(cuMemAlloc_v2, cuMemFree_v2);
}

static void *freed_at_exit;
static void free_at_exit(void) { OK(cuMemFree_v2(freed_at_exit)); }

static void leaving(void) {
  /* Registered before the pool's handler, so it runs after it, as a static object's destructor does. */
  atexit(free_at_exit);
  freed_at_exit = allocated(MIB);
  int status;
  if (fork() == 0) _exit(cuMemFreeAsync(freed_at_exit, NULL) || reached_driver != 1);
  CHECK(wait(&status) > 0 && status == 0 && stats().live_bytes == MIB);
  OK(cuMemsetD8Async(freed_at_exit, 1, MIB, NULL));
}

static void overflow(void) {
  void *blocks[5];
  for (int i = 0; i < 5; i++) OK(cuMemsetD8Async(blocks[i] = allocated(16 * MIB), i, 16 * MIB, NULL));
  CHECK(stats().live_bytes == 80 * MIB && stats().held_bytes <= 64 * MIB);
  for (int i = 0; i < 5; i++) CHECK(gpu_has(blocks[i], 4096, i, NULL));
}

static void cnmem(void) {
  struct {
    int device;
    size_t size;
    int stream_count;
    void *streams, *sizes;
  } device = {.size = 40 * MIB};
  OK(((int (*)(int, void *, unsigned))symbol_of("libcnmem.so.1", "cnmemInit"))(1, &device, 0));
  allocated(16 * MIB);
  CHECK(stats().allocations == 1);
}

/* Fails call `skip` of a short program. Returns whether there was such a call. */
static int survives_failure(uint64_t skip) {
  use_gpu(0);
  Stream stream = new_stream(NON_BLOCKING);
  void *block;
  size_t bytes;
  ebbflow_standin_fail(skip, 999);
  for (int i = 0; i < 4; i++) {
    if (i % 2 ? cuMemAllocAsync(&block, 2 * MIB, stream) : cuMemAlloc_v2(&block, 3 * MIB)) continue;
    if (!reached_driver) cuMemsetD8Async(block, i, MIB, stream);
    /* A free that fails before it starts leaves the block allocated. */
    if (i % 2 && cuMemFreeAsync(block, stream)) OK(cuMemFreeAsync(block, stream));
    if (i % 2 == 0) cuMemFree_v2(block);
    cuMemGetInfo_v2(&bytes, &bytes);
  }
  const int was_reached = !ebbflow_standin_cancel_failure();
  /* A driver that could not be started is not tried again, and then it serves the program itself. */
  ebbflow_pool *pool;
  if (ebbflow_default_pool(0, &pool) == 0) {
    CHECK(stats().live_bytes == 0);
  }
  OK(cuMemsetD8Async(block = allocated(MIB), 5, MIB, stream));
  CHECK(gpu_has(block, 4096, 5, stream));
  return was_reached;
}

/* The same for the end of a context, after which the pool serves again. */
static int ends_despite_failure(uint64_t skip, int (*end)(int)) {
  use_gpu(0);
  OK(cuMemsetD8Async(allocated(40 * MIB), 1, 40 * MIB, NULL));
  ebbflow_standin_fail(skip, 999);
  if (end(0)) OK(end(0));
  void *block;
  const int was_reached = !ebbflow_standin_cancel_failure();
  use_gpu(0);
  OK(cuMemsetD8Async(block = allocated(MIB), 5, MIB, NULL));
  CHECK(gpu_has(block, 4096, 5, NULL) && stats().allocations == 2 && cuMemAlloc_v2(&block, 64 * MIB) == OUT_OF_MEMORY);
  return was_reached;
}

static int resets_despite_failure(uint64_t skip) { return ends_despite_failure(skip, cuDevicePrimaryCtxReset_v2); }
static int releases_despite_failure(uint64_t skip) { return ends_despite_failure(skip, cuDevicePrimaryCtxRelease_v2); }

static int fail_in_turn(int (*survives)(uint64_t), int least) {
  enum { PAST_THE_END = 3 };
  for (int skip = 0, status;; skip++) {
    if (fork() == 0) exit(freopen("/dev/null", "w", stderr) && survives(skip) ? 0 : PAST_THE_END);
    CHECK(wait(&status) > 0 && WIFEXITED(status));
    if (WEXITSTATUS(status) == PAST_THE_END) return printf("%d calls failed in turn\n", skip), fflush(stdout), skip < least;
    if (status) return printf("the failure of call %d was not survived\n", skip), 1;
  }
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  if (!strcmp(arguments[1], "failures")) {
    return fail_in_turn(survives_failure, 50) || fail_in_turn(resets_despite_failure, 20) ||
           fail_in_turn(releases_despite_failure, 3);
  }
  use_gpu(0);
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0
  CASE(routes);
  CASE(plain);
  CASE(ordered);
  CASE(handed_over);
  CASE(another_gpus_stream);
  CASE(in_a_tag);
  CASE(full_card);
  CASE(pools);
  CASE(captures);
  CASE(pointers);
  CASE(peers);
  CASE(pool_peers);
  CASE(peer_resets);
  CASE(reset);
  CASE(unseen_reset);
  CASE(last_release);
  CASE(idle_after_last_release);
  CASE(release_beside_c);
  CASE(reset_with_survivor);
  CASE(reset_beside_c);
  CASE(leaving);
  CASE(overflow);
  CASE(cnmem);
  return 2;
}
