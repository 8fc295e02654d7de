/* Allocates in stream order, and keeps a buffer in step between the host and the device. Runs with or without a GPU. */
#include <ebbflow.h>

#include <stdio.h>
#include <stdlib.h>

static void check(ebbflow_status status) {
  if (status != EBBFLOW_OK) {
    fprintf(stderr, "%s\n", ebbflow_last_error());
    exit(1);
  }
}

int main(void) {
  enum { COUNT = 1000, BYTES = COUNT * sizeof(float) };
  const float value = 1.5f;
  ebbflow_pool *pool;
  ebbflow_host_pool *pinned;
  ebbflow_stream stream;
  ebbflow_synced *data;
  ebbflow_guard *guard;
  void *scratch, *on_device, *on_host;
  const char *device;
  float sum = 0;

  check(ebbflow_pool_create("auto", "limit=1GiB", &pool));
  check(ebbflow_host_pool_create_pinned(pool, NULL, &pinned));
  check(ebbflow_stream_create(pool, &stream));
  check(ebbflow_synced_create(pinned, BYTES, &data));

  check(ebbflow_alloc(pool, BYTES, stream, &scratch));
  check(ebbflow_fill(pool, scratch, COUNT, &value, sizeof value, stream));
  check(ebbflow_synced_open_device(data, EBBFLOW_OVERWRITE, 0, BYTES, pool, stream, &guard, &on_device));
  check(ebbflow_copy(pool, on_device, scratch, BYTES, stream));
  ebbflow_guard_close(guard);
  check(ebbflow_free(pool, scratch, stream)); /* the copy may not have run yet */

  check(ebbflow_synced_open_host(data, EBBFLOW_READ, 0, BYTES, &guard, &on_host));
  for (int i = 0; i < COUNT; i++) sum += ((const float *)on_host)[i];
  ebbflow_guard_close(guard);

  check(ebbflow_pool_device(pool, &device));
  printf("ebbflow %s on %s: the sum is %g\n", ebbflow_version(), device, sum);
  ebbflow_synced_destroy(data);
  ebbflow_host_pool_release(pinned);
  ebbflow_pool_release(pool);
  return sum != 1500;
}
