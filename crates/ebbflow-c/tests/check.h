/* Assertions for the C and C++ tests. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define CHECK(...) check_that((__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)
#define OK(call) CHECK((call) == 0)
#define FAILS(status, call) CHECK((call) == EBBFLOW_ERROR_##status && *ebbflow_last_error())

static inline void check_that(int holds, const char *file, int line, const char *text) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
#ifdef EBBFLOW_H
  fprintf(stderr, "the last error was: %s\n", ebbflow_last_error());
#endif
  _Exit(1);
}

static inline int all_are(const void *memory, size_t bytes, unsigned char byte) {
  for (size_t i = 0; i < bytes; i++) {
    if (((const unsigned char *)memory)[i] != byte) return 0;
  }
  return 1;
}

#ifdef EBBFLOW_H
static inline ebbflow_stats stats_of(ebbflow_pool *pool) {
  ebbflow_stats stats;
  OK(ebbflow_pool_stats(pool, &stats, sizeof stats));
  return stats;
}

static inline void *filled(ebbflow_pool *pool, size_t bytes, unsigned char byte, ebbflow_stream stream) {
  void *block;
  OK(ebbflow_alloc(pool, bytes, stream, &block));
  OK(ebbflow_fill(pool, block, bytes, &byte, 1, stream));
  return block;
}

static inline int device_has(ebbflow_pool *pool, const void *memory, size_t bytes, unsigned char byte,
                             ebbflow_stream stream) {
  void *copy = malloc(bytes);
  OK(ebbflow_download(pool, copy, memory, bytes, stream));
  OK(ebbflow_stream_synchronize(pool, stream));
  const int has = all_are(copy, bytes, byte);
  free(copy);
  return has;
}
#endif
