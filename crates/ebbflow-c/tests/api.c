/* The C interface on any device. Usage: api DEVICE */
#include <ebbflow.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

static const char *device;
static ebbflow_pool *pool;
static ebbflow_host_pool *pinned;
static ebbflow_stream first, second;

static void nap(void *unused) {
  (void)unused;
  usleep(30000);
}

static void impossible_sizes_fail_and_keep_the_cache(void) {
  const size_t sizes[] = {SIZE_MAX - 3, SIZE_MAX, (size_t)1 << 63};
  void *block = filled(pool, MIB, 1, first), *out;
  OK(ebbflow_free(pool, block, first));
  const uint64_t held = stats_of(pool).held_bytes;
  for (int i = 0; i < 3; i++) {
    out = &out;
    FAILS(TOO_LARGE, ebbflow_alloc(pool, sizes[i], first, &out));
    CHECK(out == NULL);
    FAILS(TOO_LARGE, ebbflow_alloc_aligned(pool, sizes[i], 4096, first, &out));
    FAILS(TOO_LARGE, ebbflow_host_alloc(pinned, sizes[i], &out));
  }
  FAILS(INVALID_ARGUMENT, ebbflow_alloc_aligned(pool, 1, 0, first, &out));
  FAILS(INVALID_ARGUMENT, ebbflow_alloc_aligned(pool, 1, 3, first, &out));
  CHECK(held > 0 && stats_of(pool).held_bytes == held);

  OK(ebbflow_alloc(pool, 0, first, &out));
  CHECK(out == NULL);
  OK(ebbflow_alloc(pool, 1, first, &block));
  OK(ebbflow_alloc_aligned(pool, 1000001, 1 << 16, first, &out));
  CHECK((uintptr_t)block % 256 == 0 && (uintptr_t)out % (1 << 16) == 0);
  FAILS(INVALID_ARGUMENT, ebbflow_fill(pool, out, SIZE_MAX / 2, &held, 8, first));
  OK(ebbflow_free(pool, out, first));
  OK(ebbflow_free(pool, block, first));
}

static void bad_frees_change_nothing(void) {
  ebbflow_pool *other;
  void *foreign, *host, *kept = filled(pool, 4096, 5, first), *freed = filled(pool, 4096, 6, first);
  OK(ebbflow_pool_create(device, NULL, &other));
  OK(ebbflow_alloc(other, 4096, NULL, &foreign));
  OK(ebbflow_host_alloc(pinned, 4096, &host));
  OK(ebbflow_free(pool, freed, first));
  const ebbflow_stats before = stats_of(pool);
  void *bad[] = {NULL, freed, (char *)kept + 512, (char *)host + 512, foreign, &other};
  for (int i = 0; i < 6; i++) {
    FAILS(INVALID_ARGUMENT, ebbflow_free(pool, bad[i], first));
    FAILS(INVALID_ARGUMENT, ebbflow_mark_used_on(pool, bad[i], second));
    FAILS(INVALID_ARGUMENT, ebbflow_host_free(pinned, bad[i]));
  }
  const ebbflow_stats after = stats_of(pool);
  CHECK(memcmp(&before, &after, sizeof after) == 0 && device_has(pool, kept, 4096, 5, first));
  OK(ebbflow_host_free(pinned, host));
  FAILS(INVALID_ARGUMENT, ebbflow_host_free(pinned, host));
  OK(ebbflow_free(pool, kept, first));
  ebbflow_pool_release(other);
}

static void *has_no_message(void *unused) { return *ebbflow_last_error() ? &pool : unused; }

static void bad_arguments_are_named(void) {
  ebbflow_pool *other;
  ebbflow_guard *guard;
  pthread_t thread;
  void *out;
  FAILS(INVALID_ARGUMENT, ebbflow_pool_create("cuda:x", NULL, &other));
  FAILS(UNAVAILABLE, ebbflow_pool_create("cuda:999", NULL, &other));
  FAILS(INVALID_ARGUMENT, ebbflow_pool_create(device, "limt=1", &other));
  CHECK(other == NULL && strstr(ebbflow_last_error(), "limt"));
  OK(pthread_create(&thread, NULL, has_no_message, NULL));
  OK(pthread_join(thread, &out));
  CHECK(out == NULL);

  FAILS(INVALID_ARGUMENT, ebbflow_pool_create(device, NULL, NULL));
  FAILS(INVALID_ARGUMENT, ebbflow_default_pool(-2, &other));
  FAILS(INVALID_ARGUMENT, ebbflow_alloc(NULL, 1, NULL, &out));
  FAILS(INVALID_ARGUMENT, ebbflow_alloc(pool, 1, NULL, NULL));
  FAILS(INVALID_ARGUMENT, ebbflow_pool_stats(pool, NULL, 8));
  FAILS(INVALID_ARGUMENT, ebbflow_fill(pool, &out, 1, NULL, 1, first));
  FAILS(INVALID_ARGUMENT, ebbflow_fill(pool, &out, 1, &out, 3, first));
  FAILS(INVALID_ARGUMENT, ebbflow_fill_many(pool, NULL, 1, 0, first));
  FAILS(INVALID_ARGUMENT, ebbflow_upload(pool, NULL, &out, 1, first));
  FAILS(INVALID_ARGUMENT, ebbflow_stream_run_on_host(pool, first, NULL, NULL));
  FAILS(INVALID_ARGUMENT, ebbflow_synced_open_host(NULL, EBBFLOW_READ, 0, 0, &guard, &out));
  ebbflow_pool_release(NULL);
  ebbflow_guard_close(NULL);
  CHECK(stats_of(pool).allocations == 0);
}

static void figures_fit_older_and_newer_callers(void) {
  uint64_t words[32];
  void *block = filled(pool, 100, 0, first);
  memset(words, 0xFF, sizeof words);
  OK(ebbflow_pool_stats(pool, (ebbflow_stats *)words, 8));
  CHECK(words[0] == 100 && words[1] == UINT64_MAX);
  OK(ebbflow_pool_stats(pool, (ebbflow_stats *)words, sizeof words));
  CHECK(words[1] == 100 && words[31] == 0);
  OK(ebbflow_free(pool, block, first));
  OK(ebbflow_pool_reset_peaks(pool));
  CHECK(stats_of(pool).peak_live_bytes == 0);
}

static void a_warm_call_leaves_the_driver_alone(void) {
  ebbflow_stream streams[] = {first, NULL};
  for (int s = 0; s < 2; s++) {
    void *block, *kept = filled(pool, 1, 0, streams[s]);
    uint64_t calls = 0;
    for (int i = 0; i < 100; i++) {
      if (i == 2) calls = stats_of(pool).driver_calls;
      OK(ebbflow_alloc(pool, 4096, streams[s], &block));
      OK(ebbflow_free(pool, block, streams[s]));
    }
    CHECK(stats_of(pool).driver_calls == calls);
    OK(ebbflow_free(pool, kept, streams[s]));
  }
}

static void reuse_follows_every_stream_that_was_named(void) {
  const unsigned char late = 0xAA;
  OK(ebbflow_pool_set_limit(pool, 4 * MIB));
  for (int by_mark = 0; by_mark < 2; by_mark++) {
    void *block = filled(pool, 4 * MIB, 0, first);
    OK(ebbflow_stream_synchronize(pool, first));
    OK(ebbflow_stream_run_on_host(pool, second, nap, NULL));
    OK(ebbflow_fill(pool, block, 4096, &late, 1, second));
    if (by_mark) OK(ebbflow_mark_used_on(pool, block, second));
    OK(ebbflow_free(pool, block, by_mark ? first : second));
    block = filled(pool, 4 * MIB, 0xBB, first);
    OK(ebbflow_pool_synchronize(pool));
    CHECK(device_has(pool, block, 4096, 0xBB, first));
    OK(ebbflow_free(pool, block, first));
  }
}

static void a_stream_in_use_stays_registered(void) {
  ebbflow_workspace *workspace;
  void *block = filled(pool, 4096, 1, first);
  FAILS(IN_USE, ebbflow_stream_unregister(pool, first));
  OK(ebbflow_mark_used_on(pool, block, second));
  FAILS(IN_USE, ebbflow_stream_unregister(pool, second));
  OK(ebbflow_free(pool, block, first));
  OK(ebbflow_workspace_create(pool, first, &workspace));
  FAILS(IN_USE, ebbflow_stream_unregister(pool, first));
  ebbflow_workspace_destroy(workspace);
  OK(ebbflow_stream_unregister(pool, first));
  FAILS(INVALID_ARGUMENT, ebbflow_stream_unregister(pool, first));
  OK(ebbflow_stream_unregister(pool, NULL));
}

static void limits_hold_and_trims_release(void) {
  uint64_t bytes;
  void *out;
  OK(ebbflow_pool_set_limit(pool, 8 * MIB));
  void *block = filled(pool, 6 * MIB, 1, first);
  OK(ebbflow_pool_available(pool, &bytes));
  CHECK(bytes == 2 * MIB && stats_of(pool).limit_bytes == 8 * MIB);
  FAILS(OUT_OF_MEMORY, ebbflow_alloc(pool, 4 * MIB, first, &out));
  CHECK(strstr(ebbflow_last_error(), "limit") && stats_of(pool).out_of_memory == 1);
  OK(ebbflow_pool_set_limit(pool, EBBFLOW_NO_LIMIT));
  OK(ebbflow_free(pool, filled(pool, 4 * MIB, 1, first), first));
  OK(ebbflow_free(pool, block, first));
  OK(ebbflow_pool_trim(pool, &bytes));
  CHECK(bytes >= 10 * MIB && stats_of(pool).held_bytes == 0);
}

static void fills_touch_only_their_ranges(void) {
  const uint16_t pair = 0x0201;
  unsigned char *block = filled(pool, 16, 9, first), seen[16];
  const ebbflow_range ranges[] = {{block + 8, 3}, {NULL, 0}, {block + 14, 1}};
  OK(ebbflow_fill(pool, block + 1, 2, &pair, 2, first));
  OK(ebbflow_fill_many(pool, ranges, 3, 7, first));
  OK(ebbflow_fill_many(pool, NULL, 0, 7, first));
  OK(ebbflow_download(pool, seen, block, 16, first));
  OK(ebbflow_stream_synchronize(pool, first));
  OK(memcmp(seen, (unsigned char[]){9, 1, 2, 1, 2, 9, 9, 9, 7, 7, 7, 9, 9, 9, 7, 9}, 16));
}

static void a_workspace_only_grows(void) {
  ebbflow_workspace *workspace;
  void *large, *again;
  size_t size;
  uint64_t available;
  OK(ebbflow_pool_set_limit(pool, 8 * MIB));
  OK(ebbflow_workspace_create(pool, first, &workspace));
  OK(ebbflow_workspace_reserve(workspace, 2 * MIB, &large));
  FAILS(OUT_OF_MEMORY, ebbflow_workspace_reserve(workspace, 16 * MIB, &again));
  OK(ebbflow_workspace_reserve(workspace, 100, &again));
  OK(ebbflow_workspace_size(workspace, &size));
  OK(ebbflow_workspace_available(workspace, &available));
  CHECK(again == large && size == 2 * MIB && available == 6 * MIB);
  OK(ebbflow_workspace_clear(workspace));
  CHECK(stats_of(pool).live_bytes == 0);
  ebbflow_workspace_destroy(workspace);
}

static void a_held_host_block_outlasts_its_upload(void) {
  ebbflow_stats stats;
  void *host, *block = filled(pool, 2 * MIB, 0, first);
  OK(ebbflow_host_pool_set_limit(pinned, 2 * MIB));
  OK(ebbflow_host_alloc(pinned, 2 * MIB, &host));
  memset(host, 1, 2 * MIB);
  OK(ebbflow_stream_run_on_host(pool, first, nap, NULL));
  OK(ebbflow_upload(pool, block, host, 4096, first));
  OK(ebbflow_host_hold(pinned, host, pool, first));
  OK(ebbflow_host_free(pinned, host));
  OK(ebbflow_host_alloc(pinned, 2 * MIB, &host));
  memset(host, 2, 2 * MIB);
  CHECK(device_has(pool, block, 4096, 1, first));
  OK(ebbflow_host_free(pinned, host));
  OK(ebbflow_host_pool_trim(pinned, NULL));
  OK(ebbflow_host_pool_stats(pinned, &stats, sizeof stats));
  CHECK(stats.held_bytes == 0 && stats.peak_held_bytes == 2 * MIB && stats.frees == 2);
}

static void a_synced_buffer_copies_only_what_is_stale(void) {
  const unsigned char two = 2;
  unsigned char mine[200];
  ebbflow_synced *data;
  ebbflow_synced_stats stats;
  ebbflow_guard *guard, *clash;
  void *at, *other;
  OK(ebbflow_synced_create(pinned, 4096, &data));
  OK(ebbflow_synced_open_host(data, EBBFLOW_WRITE, 0, 4096, &guard, &at));
  CHECK(all_are(at, 4096, 0));
  memset(at, 1, 4096);
  FAILS(IN_USE, ebbflow_synced_open_host(data, EBBFLOW_READ, 0, 1, &clash, &other));
  FAILS(IN_USE, ebbflow_synced_resize(data, 1));
  ebbflow_guard_close(guard);
  FAILS(INVALID_ARGUMENT, ebbflow_synced_open_host(data, 3, 0, 1, &guard, &at));
  FAILS(INVALID_ARGUMENT, ebbflow_synced_open_host(data, EBBFLOW_READ, 4096, 1, &guard, &at));
  FAILS(INVALID_ARGUMENT, ebbflow_synced_open_host(data, EBBFLOW_READ, 2, SIZE_MAX, &guard, &at));

  OK(ebbflow_synced_prefetch_to_device(data, 0, 4096, pool, second));
  OK(ebbflow_synced_open_device(data, EBBFLOW_WRITE, 100, 100, pool, first, &guard, &at));
  OK(ebbflow_stream_run_on_host(pool, first, nap, NULL));
  OK(ebbflow_fill(pool, at, 100, &two, 1, first));
  ebbflow_guard_close(guard);
  OK(ebbflow_synced_prefetch_to_host(data, 0, 4096, pool, second));
  OK(ebbflow_synced_resize(data, 200));
  OK(ebbflow_synced_shrink_to_fit(data));
  OK(ebbflow_synced_anchor(data));
  OK(ebbflow_synced_open_host(data, EBBFLOW_READ, 0, 200, &guard, &at));
  ebbflow_guard_close(guard);
  OK(ebbflow_synced_get_stats(data, &stats, sizeof stats));
  CHECK(stats.uploaded_bytes == 4096 && stats.downloaded_bytes == 100 && stats.host_bytes == 200);
  FAILS(IN_USE, ebbflow_synced_resize(data, 4096));

  memset(mine, 3, sizeof mine);
  FAILS(INVALID_ARGUMENT, ebbflow_synced_adopt_host(data, mine, 199));
  OK(ebbflow_synced_adopt_host(data, mine, sizeof mine));
  OK(ebbflow_host_pool_trim(pinned, NULL));
  CHECK(all_are(at, 100, 1) && all_are((char *)at + 100, 100, 2));
  OK(ebbflow_synced_adopt_device(data, filled(pool, 200, 4, first), 200, pool, first));
  OK(ebbflow_synced_open_host(data, EBBFLOW_READ, 0, 200, &guard, &at));
  CHECK(at == mine && all_are(mine, 200, 4));
  OK(ebbflow_synced_synchronize(data));
  ebbflow_synced_destroy(data);
  ebbflow_guard_close(guard);
}

static void compaction_gives_back_the_gaps_between_buffers(void) {
  enum { COUNT = 32, BYTES = 256 << 10 };
  ebbflow_synced *data[COUNT];
  ebbflow_guard *guard;
  uint64_t released;
  void *at;
  for (unsigned char i = 0; i < COUNT; i++) {
    OK(ebbflow_synced_create(pinned, BYTES, &data[i]));
    OK(ebbflow_synced_open_device(data[i], EBBFLOW_OVERWRITE, 0, BYTES, pool, first, &guard, &at));
    OK(ebbflow_fill(pool, at, BYTES, &i, 1, first));
    ebbflow_guard_close(guard);
  }
  for (int i = 0; i < COUNT; i++) {
    if (i % 8) ebbflow_synced_destroy(data[i]);
  }
  OK(ebbflow_pool_trim(pool, NULL));
  const uint64_t held = stats_of(pool).held_bytes;
  OK(ebbflow_pool_compact(pool, 0, &released));
  CHECK(released == 0);
  OK(ebbflow_pool_compact(pool, EBBFLOW_NO_LIMIT, &released));
  CHECK(released > 0 && stats_of(pool).held_bytes == held - released);
  for (int i = 0; i < COUNT; i += 8) {
    OK(ebbflow_synced_hint_not_needed(data[i]));
    OK(ebbflow_host_pool_compact(pinned, EBBFLOW_NO_LIMIT, NULL));
    OK(ebbflow_synced_hint_needed_soon(data[i], pool));
    OK(ebbflow_synced_open_host(data[i], EBBFLOW_READ, 0, BYTES, &guard, &at));
    CHECK(all_are(at, BYTES, i));
    ebbflow_guard_close(guard);
    ebbflow_synced_destroy(data[i]);
  }
}

static void *churn(void *byte) {
  for (int round = 0; round < 10; round++) {
    ebbflow_stream stream;
    OK(ebbflow_stream_create(pool, &stream));
    for (size_t i = 1; i <= 10; i++) {
      void *block = filled(pool, 700 * i, (uintptr_t)byte, stream);
      CHECK(i % 5 || device_has(pool, block, 700 * i, (uintptr_t)byte, stream));
      OK(ebbflow_free(pool, block, stream));
    }
    OK(ebbflow_stream_unregister(pool, stream));
  }
  return NULL;
}

static void threads_share_a_pool_while_streams_come_and_go(void) {
  pthread_t threads[4];
  for (uintptr_t i = 0; i < 4; i++) OK(pthread_create(&threads[i], NULL, churn, (void *)(i + 1)));
  for (int i = 0; i < 4; i++) OK(pthread_join(threads[i], NULL));
  CHECK(stats_of(pool).frees == 400 && stats_of(pool).live_bytes == 0);
}

static void an_interior_pointer_finds_its_block(void) {
  char *blocks[3];
  void *start;
  size_t bytes;
  for (int round = 0; round < 2; round++) {
    for (size_t i = 0; i < 3; i++) blocks[i] = filled(pool, 1000 + i, 1, first);
    OK(ebbflow_free(pool, blocks[1], first));
    OK(ebbflow_find_block(pool, blocks[2] + 1001, &start, &bytes));
    CHECK(start == blocks[2] && bytes == 1002);
    FAILS(INVALID_ARGUMENT, ebbflow_find_block(pool, blocks[0] + 1000, &start, &bytes));
    FAILS(INVALID_ARGUMENT, ebbflow_find_block(pool, blocks[1], &start, &bytes));
    FAILS(INVALID_ARGUMENT, ebbflow_find_block(pool, NULL, &start, &bytes));
    CHECK(start == NULL && bytes == 0);
    for (int i = 0; i < 3; i += 2) OK(ebbflow_free(pool, blocks[i], first));
  }
}

int main(int count, char **arguments) {
  void (*const tests[])(void) = {
      impossible_sizes_fail_and_keep_the_cache,
      bad_frees_change_nothing,
      an_interior_pointer_finds_its_block,
      bad_arguments_are_named,
      figures_fit_older_and_newer_callers,
      a_warm_call_leaves_the_driver_alone,
      reuse_follows_every_stream_that_was_named,
      a_stream_in_use_stays_registered,
      limits_hold_and_trims_release,
      fills_touch_only_their_ranges,
      a_workspace_only_grows,
      a_held_host_block_outlasts_its_upload,
      a_synced_buffer_copies_only_what_is_stale,
      compaction_gives_back_the_gaps_between_buffers,
      threads_share_a_pool_while_streams_come_and_go,
  };
  CHECK(count == 2);
  device = arguments[1];
  for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
    OK(ebbflow_pool_create(device, NULL, &pool));
    OK(ebbflow_host_pool_create_pinned(pool, NULL, &pinned));
    OK(ebbflow_stream_create(pool, &first));
    OK(ebbflow_stream_create(pool, &second));
    tests[i]();
    ebbflow_pool_release(pool);
    ebbflow_host_pool_release(pinned);
  }
  return 0;
}
