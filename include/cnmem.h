/* The CNMeM interface, as ebbflow provides it. Link with -lcnmem.
 *
 * Each device has a root manager, which serves the NULL stream, and a child manager for each registered stream. The
 * calling thread's current device picks among them. Every call is thread-safe.
 */
#ifndef EBBFLOW_CNMEM_H
#define EBBFLOW_CNMEM_H

#ifdef __cplusplus
#include <cstdio>
#endif
#include <stdio.h>

/* Programs expect this header to declare the CUDA runtime. Without a toolkit, the stream type is enough. */
#if defined(__has_include)
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st *cudaStream_t;
#endif
#else
#include <cuda_runtime_api.h>
#endif

#define CNMEM_API
#define CNMEM_VERSION 100

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  CNMEM_STATUS_SUCCESS = 0,
  CNMEM_STATUS_CUDA_ERROR = 1,
  CNMEM_STATUS_INVALID_ARGUMENT = 2,
  CNMEM_STATUS_NOT_INITIALIZED = 3,
  CNMEM_STATUS_OUT_OF_MEMORY = 4,
  CNMEM_STATUS_UNKNOWN_ERROR = 5
} cnmemStatus_t;

typedef enum {
  CNMEM_FLAGS_DEFAULT = 0,
  CNMEM_FLAGS_CANNOT_GROW = 1,  /* take nothing from the driver after cnmemInit */
  CNMEM_FLAGS_CANNOT_STEAL = 2, /* never take free memory away from a stream */
  CNMEM_FLAGS_MANAGED = 4       /* use managed memory */
} cnmemManagerFlags_t;

typedef struct cnmemDevice_t_ {
  int device;
  size_t size; /* bytes to take at once; 0 means half the device */
  int numStreams;
  cudaStream_t *streams;
  size_t *streamSizes; /* NULL, or each stream's share of `size`; rounded up in place to multiples of 512 */
} cnmemDevice_t;

/* Takes each device's memory, and counts as one reference. If it fails, nothing is kept. */
cnmemStatus_t cnmemInit(int numDevices, const cnmemDevice_t *devices, unsigned flags);
/* The same as cnmemRelease. */
cnmemStatus_t cnmemFinalize(void);
/* Adds a reference. */
cnmemStatus_t cnmemRetain(void);
/* Drops a reference. The last gives all memory back to the driver, freed or not, and blocks for the work on it. */
cnmemStatus_t cnmemRelease(void);

/* Gives a stream, which is not NULL, an empty manager unless it has one. If a destroyed stream had the same handle,
 * it blocks for the whole device, and so does cnmemInit. */
cnmemStatus_t cnmemRegisterStream(cudaStream_t stream);
/* Takes `size` bytes, rounded up to 512, from the stream's own free memory, the root's, the driver, or other streams',
 * in that order. Zero bytes give NULL. It blocks for the NULL stream when a non-blocking stream draws on the root, and
 * for the whole device when it steals. */
cnmemStatus_t cnmemMalloc(void **ptr, size_t size, cudaStream_t stream);
/* `stream` is the one that the memory was allocated on, or NULL, which gives it to the root. Freeing NULL succeeds. */
cnmemStatus_t cnmemFree(void *ptr, cudaStream_t stream);

/* The figures of one manager, not of the device. The root counts what its children have as used. */
cnmemStatus_t cnmemMemGetInfo(size_t *freeMem, size_t *totalMem, cudaStream_t stream);
/* Lists the blocks of the stream's manager, and then of the root. */
cnmemStatus_t cnmemPrintMemoryState(FILE *file, cudaStream_t stream);
/* The enumerator's name. */
const char *cnmemGetErrorString(cnmemStatus_t status);

#ifdef __cplusplus
}
#endif

#endif
