/* The CUDA driver, real or stand-in, for tests that are built with no toolkit. */
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include "check.h"

typedef struct CUstream_st *Stream;
enum { BLOCKING = 0, NON_BLOCKING = 1 };

#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned);
int cuDeviceGetCount(int *);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxGetCurrent(void **);
int cuCtxSynchronize(void);
int cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAlloc_v2(void **, size_t);
int cuMemFree_v2(void *);
int cuMemsetD8Async(void *, unsigned char, size_t, Stream);
int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, Stream);
int cuMemcpyDtoDAsync_v2(void *, const void *, size_t, Stream);
int cuStreamCreate(Stream *, unsigned);
int cuStreamDestroy_v2(Stream);
int cuStreamSynchronize(Stream);
int cuLaunchHostFunc(Stream, void (*)(void *), void *);
int cuStreamBeginCapture_v2(Stream, int);
int cuStreamEndCapture(Stream, void **);
int cuGraphInstantiateWithFlags(void **, void *, unsigned long long);
int cuGraphLaunch(void *, Stream);
int cuGraphExecDestroy(void *);
int cuGraphDestroy(void *);
#ifdef __cplusplus
}
#endif

#define DRIVER(name) ((__typeof__(name) *)symbol_of("libcuda.so.1", #name))
#define CU(name, ...) OK(DRIVER(name)(__VA_ARGS__))

static inline void *symbol_of(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_NOW), *symbol = handle ? dlsym(handle, name) : NULL;
  check_that(symbol != NULL, library, 0, name);
  return symbol;
}

static inline void use_gpu(int ordinal) {
  void *context;
  CU(cuInit, 0);
  CU(cuDevicePrimaryCtxRetain, &context, ordinal);
  CU(cuCtxSetCurrent, context);
}

static inline Stream new_stream(unsigned flags) {
  Stream stream;
  CU(cuStreamCreate, &stream, flags);
  return stream;
}

static inline void nap(void *unused) {
  (void)unused;
  usleep(30000);
}

/* Holds a stream back, so that on a real GPU a missing wait shows as wrong bytes. */
static inline void delay(Stream stream) { CU(cuLaunchHostFunc, stream, nap, NULL); }

static inline int gpu_has(const void *memory, size_t bytes, unsigned char byte, Stream stream) {
  void *copy = malloc(bytes);
  CU(cuMemcpyDtoHAsync_v2, copy, memory, bytes, stream);
  CU(cuStreamSynchronize, stream);
  const int has = all_are(copy, bytes, byte);
  free(copy);
  return has;
}
