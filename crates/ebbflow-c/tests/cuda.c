/* The C interface with the caller's own CUDA streams and graphs. */
#include <ebbflow.h>
#include <pthread.h>

#include "driver.h"

static ebbflow_pool *pool;

static void streams_may_die_once_unregistered_or_if_never_registered(void) {
  for (int round = 0; round < 200; round++) {
    const int registered = round / 3 % 2;
    const Stream stream = new_stream(NON_BLOCKING);
    if (registered) OK(ebbflow_stream_register(pool, stream));
    void *block = filled(pool, 8 * MIB, round, stream);
    CHECK(round % 2 || device_has(pool, block, 4096, round, stream));
    if (round < 6) delay(stream);
    CU(cuMemsetD8Async, block, 0xFF, 4096, stream);
    OK(ebbflow_free(pool, block, stream));
    if (registered) OK(ebbflow_stream_unregister(pool, stream));
    CU(cuStreamDestroy_v2, stream);
  }
  CHECK(stats_of(pool).peak_held_bytes <= 64 * MIB);
}

static void a_registered_stream_may_die_with_its_pool_before_a_synced_buffer(void) {
  ebbflow_pool *brief;
  ebbflow_host_pool *host;
  ebbflow_synced *data;
  const Stream stream = new_stream(NON_BLOCKING);
  OK(ebbflow_pool_create("cuda", NULL, &brief));
  OK(ebbflow_host_pool_create_pinned(brief, NULL, &host));
  OK(ebbflow_synced_create(host, 4096, &data));
  OK(ebbflow_synced_prefetch_to_device(data, 0, 4096, brief, NULL));
  OK(ebbflow_stream_register(brief, stream));
  OK(ebbflow_free(brief, filled(brief, 4096, 1, stream), stream));
  ebbflow_pool_release(brief);
  CU(cuStreamDestroy_v2, stream);
  ebbflow_synced_destroy(data);
  ebbflow_host_pool_release(host);
}

static void *close_guard(void *guard) {
  ebbflow_guard_close(guard);
  return NULL;
}

static void a_guard_on_the_per_thread_stream_may_close_on_another_thread(void) {
  const Stream per_thread = (Stream)2, reader = new_stream(NON_BLOCKING);
  ebbflow_host_pool *host;
  ebbflow_synced *data;
  ebbflow_guard *guard;
  pthread_t closer;
  void *values;
  OK(ebbflow_host_pool_create_pinned(pool, NULL, &host));
  OK(ebbflow_synced_create(host, 4096, &data));
  OK(ebbflow_synced_open_device(data, EBBFLOW_WRITE, 0, 4096, pool, per_thread, &guard, &values));
  delay(per_thread);
  CU(cuMemsetD8Async, values, 6, 4096, per_thread);
  OK(pthread_create(&closer, NULL, close_guard, guard));
  OK(pthread_join(closer, NULL));
  OK(ebbflow_synced_open_device(data, EBBFLOW_READ, 0, 4096, pool, reader, &guard, &values));
  CHECK(gpu_has(values, 4096, 6, reader));
  ebbflow_guard_close(guard);
  ebbflow_synced_destroy(data);
  ebbflow_host_pool_release(host);
  CU(cuStreamDestroy_v2, reader);
}

static void *end_capture(ebbflow_arena *arena, Stream stream) {
  void *graph;
  CU(cuStreamEndCapture, stream, &graph);
  OK(ebbflow_arena_end_capture(arena));
  return graph;
}

static void a_graph_keeps_its_addresses(Stream stream) {
  ebbflow_arena *arena;
  void *launchable, *temporaries[3], *result = filled(pool, 4096, 0, stream);
  OK(ebbflow_arena_create(pool, &arena));
  FAILS(INVALID_ARGUMENT, ebbflow_arena_end_capture(arena));
  OK(ebbflow_arena_begin_capture(arena, stream));
  FAILS(INVALID_ARGUMENT, ebbflow_arena_begin_capture(arena, stream));
  CU(cuStreamBeginCapture_v2, stream, 0);
  for (int i = 0; i < 3; i++) temporaries[i] = filled(pool, 16 * MIB, 1 + i, stream);
  OK(ebbflow_copy(pool, result, temporaries[1], 4096, stream));
  for (int i = 0; i < 3; i++) OK(ebbflow_free(pool, temporaries[i], stream));
  void *graph = end_capture(arena, stream);
  CU(cuGraphInstantiateWithFlags, &launchable, graph, 0);

  char *outside = filled(pool, 1024 * MIB, 9, stream);
  for (int i = 0; i < 3; i++) {
    CHECK((char *)temporaries[i] + 16 * MIB <= outside || outside + 1024 * MIB <= (char *)temporaries[i]);
  }
  OK(ebbflow_pool_trim(pool, NULL));
  OK(ebbflow_pool_compact(pool, EBBFLOW_NO_LIMIT, NULL));
  for (int i = 0; i < 1000; i++) CU(cuGraphLaunch, launchable, stream);
  CHECK(device_has(pool, result, 4096, 2, stream));
  for (size_t at = 0; at < 1024 * MIB; at += 8 * MIB) CHECK(device_has(pool, outside + at, 512, 9, stream));

  CU(cuGraphExecDestroy, launchable);
  CU(cuGraphDestroy, graph);
  ebbflow_arena_destroy(arena);
  OK(ebbflow_free(pool, outside, stream));
  OK(ebbflow_free(pool, result, stream));
}

static void running_out_does_not_ruin_a_capture(Stream stream) {
  ebbflow_arena *arena;
  void *out;
  OK(ebbflow_pool_set_limit(pool, 32 * MIB));
  OK(ebbflow_arena_create(pool, &arena));
  OK(ebbflow_arena_begin_capture(arena, stream));
  CU(cuStreamBeginCapture_v2, stream, 0);
  void *block = filled(pool, 16 * MIB, 1, stream);
  FAILS(OUT_OF_MEMORY, ebbflow_alloc(pool, 32 * MIB, stream, &out));
  FAILS(CAPTURING, ebbflow_stream_synchronize(pool, stream));
  OK(ebbflow_free(pool, block, stream));
  /* It is abandoned: the graph is never launched, and the arena is never told. */
  CU(cuStreamEndCapture, stream, &out);
  CU(cuGraphDestroy, out);
  ebbflow_arena_destroy(arena);
  OK(ebbflow_pool_set_limit(pool, EBBFLOW_NO_LIMIT));
}

static void an_unannounced_capture_is_refused(Stream unregistered) {
  void *out;
  CU(cuStreamBeginCapture_v2, unregistered, 0);
  FAILS(CAPTURING, ebbflow_alloc(pool, 512, unregistered, &out));
  CU(cuStreamEndCapture, unregistered, &out);
  CU(cuGraphDestroy, out);
}

static void the_default_pool_follows_the_current_gpu(void) {
  int count;
  CU(cuDeviceGetCount, &count);
  for (int gpu = count - 1; gpu >= 0; gpu--) {
    ebbflow_pool *current, *numbered;
    const char *name;
    use_gpu(gpu);
    OK(ebbflow_default_pool(EBBFLOW_CURRENT_DEVICE, &current));
    OK(ebbflow_default_pool(gpu, &numbered));
    OK(ebbflow_pool_device(current, &name));
    CHECK(current == numbered && atoi(name + strlen("cuda:")) == gpu);
    ebbflow_pool_release(current);
    ebbflow_pool_release(numbered);
  }
}

static ebbflow_tag_stats stats_of_tag(const char *name) {
  ebbflow_tag_stats stats;
  OK(ebbflow_pool_tag_stats(pool, name, &stats, sizeof stats));
  return stats;
}

static void tags_sleep_and_wake(void) {
  ebbflow_tag_scope *weights, *cache, *refused;
  void *out;
  OK(ebbflow_free(pool, filled(pool, 4 * MIB, 9, NULL), NULL));
  OK(ebbflow_tag_begin("weights", EBBFLOW_KEEP, &weights));
  OK(ebbflow_tag_begin("cache", EBBFLOW_DISCARD, &cache));
  void *discarded = filled(pool, 8 * MIB, 2, NULL);
  ebbflow_tag_end(cache);
  void *kept = filled(pool, 4 * MIB, 1, NULL);
  ebbflow_tag_end(weights);
  void *untagged = filled(pool, 2 * MIB, 3, NULL);
  FAILS(INVALID_ARGUMENT, ebbflow_tag_begin("cache", EBBFLOW_KEEP, &refused));
  FAILS(INVALID_ARGUMENT, ebbflow_tag_begin("other", 2, &refused));
  FAILS(INVALID_ARGUMENT, ebbflow_tag_begin(NULL, EBBFLOW_KEEP, &refused));
  FAILS(INVALID_ARGUMENT, ebbflow_pool_sleep(pool, "other"));
  CHECK(stats_of_tag("weights").held_bytes == 4 * MIB && stats_of_tag("cache").held_bytes == 8 * MIB);

  OK(ebbflow_pool_sleep(pool, "cache"));
  CHECK(stats_of_tag("cache").is_asleep && stats_of_tag("cache").asleep_bytes == 8 * MIB);
  CHECK(!stats_of_tag(EBBFLOW_UNTAGGED).is_asleep && gpu_has(untagged, 2 * MIB, 3, NULL));
  OK(ebbflow_pool_sleep(pool, NULL));
  CHECK(stats_of(pool).held_bytes == 0 && stats_of_tag("weights").saved_bytes == 4 * MIB);
  FAILS(ASLEEP, ebbflow_alloc(pool, 1, NULL, &out));

  OK(ebbflow_pool_wake(pool, "weights"));
  CHECK(stats_of(pool).held_bytes == 4 * MIB && gpu_has(kept, 4 * MIB, 1, NULL));
  OK(ebbflow_pool_wake(pool, NULL));
  CHECK(gpu_has(discarded, 8 * MIB, 0, NULL) && gpu_has(untagged, 2 * MIB, 3, NULL));
  OK(ebbflow_free(pool, kept, NULL));
  OK(ebbflow_free(pool, discarded, NULL));
  OK(ebbflow_free(pool, untagged, NULL));
}

static void everything_has_come_back(void) {
  OK(ebbflow_pool_trim(pool, NULL));
  CHECK(stats_of(pool).held_bytes == 0);
}

int main(void) {
  use_gpu(0);
  OK(ebbflow_pool_create("cuda", NULL, &pool));
  streams_may_die_once_unregistered_or_if_never_registered();
  a_registered_stream_may_die_with_its_pool_before_a_synced_buffer();
  a_guard_on_the_per_thread_stream_may_close_on_another_thread();
  for (int registered = 0; registered < 2; registered++) {
    const Stream stream = new_stream(NON_BLOCKING);
    if (registered) OK(ebbflow_stream_register(pool, stream));
    if (!registered) an_unannounced_capture_is_refused(stream);
    a_graph_keeps_its_addresses(stream);
    everything_has_come_back();
    running_out_does_not_ruin_a_capture(stream);
    if (registered) OK(ebbflow_stream_unregister(pool, stream));
    CU(cuStreamDestroy_v2, stream);
    everything_has_come_back();
  }
  tags_sleep_and_wake();
  everything_has_come_back();
  the_default_pool_follows_the_current_gpu();
  ebbflow_pool_release(pool);
  return 0;
}
