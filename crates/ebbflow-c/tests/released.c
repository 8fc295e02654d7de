/* A program written for 227ea92. It has that release's declarations, as its binary would, so never update it. */
#include <stdint.h>

#include "check.h"

typedef struct {
  uint64_t live, peak_live, held, peak_held, limit, allocations, frees, driver_calls, remapped, waits, out_of_memory;
} Stats;
enum { INVALID_ARGUMENT = 1, OUT_OF_MEMORY = 2, IN_USE = 8 };

const char *ebbflow_last_error(void);
int ebbflow_pool_create(const char *device, const char *settings, void **pool);
int ebbflow_pool_stats(void *pool, Stats *stats, size_t size);
int ebbflow_pool_trim(void *pool, uint64_t *released);
void ebbflow_pool_release(void *pool);
int ebbflow_stream_create(void *pool, void **stream);
int ebbflow_stream_synchronize(void *pool, void *stream);
int ebbflow_stream_unregister(void *pool, void *stream);
int ebbflow_alloc(void *pool, size_t bytes, void *stream, void **pointer);
int ebbflow_free(void *pool, void *pointer, void *stream);
int ebbflow_upload(void *pool, void *to, const void *from, size_t bytes, void *stream);
int ebbflow_download(void *pool, void *to, const void *from, size_t bytes, void *stream);

int main(int count, char **arguments) {
  CHECK(count == 2);
  void *pool, *stream, *block, *refused;
  char text[6] = "";
  OK(ebbflow_pool_create(arguments[1], "limit=64MiB,headroom=0,max_idle=32MiB", &pool));
  OK(ebbflow_stream_create(pool, &stream));
  OK(ebbflow_alloc(pool, 40 * MIB, stream, &block));
  OK(ebbflow_upload(pool, block, "hello", sizeof text, stream));
  OK(ebbflow_download(pool, text, block, sizeof text, stream));
  OK(ebbflow_stream_synchronize(pool, stream));
  CHECK(!strcmp(text, "hello"));
  CHECK(ebbflow_alloc(pool, 40 * MIB, stream, &refused) == OUT_OF_MEMORY && *ebbflow_last_error());
  CHECK(ebbflow_stream_unregister(pool, stream) == IN_USE);
  OK(ebbflow_free(pool, block, stream));
  CHECK(ebbflow_free(pool, block, stream) == INVALID_ARGUMENT);
  OK(ebbflow_stream_unregister(pool, stream));
  OK(ebbflow_pool_trim(pool, NULL));

  Stats stats[2] = {[1].live = 7};
  OK(ebbflow_pool_stats(pool, stats, sizeof *stats));
  CHECK(stats->live == 0 && stats->peak_live == 40 * MIB && stats->held == 0 && stats->limit == 64 * MIB);
  CHECK(stats->allocations == 1 && stats->frees == 1 && stats->out_of_memory == 1 && stats[1].live == 7);
  ebbflow_pool_release(pool);
  return 0;
}
