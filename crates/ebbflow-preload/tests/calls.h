/* The driver's calls that the preload tests add to driver.h. */
#pragma once

#include <stdint.h>

#include "../../ebbflow-c/tests/driver.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, MAPPING_FAILED = 205, INVALID_HANDLE = 400 };
enum { NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
enum { PER_THREAD_FLAG = 2, RESERVED = 5, USED = 7, USED_PEAK = 8 };
#define PER_THREAD ((Stream)2)

typedef struct {
  int kind, handle_types, location, device;
  void *attributes;
  size_t most;
  char rest[56];
} PoolProperties;

typedef struct {
  char bytes[64];
} IpcHandle;

int cuGetProcAddress(const char *, void **, int, uint64_t);
int cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);
int cuMemAllocPitch_v2(void **, size_t *, size_t, size_t, unsigned);
int cuMemAllocManaged(void **, size_t, unsigned);
int cuMemAllocAsync(void **, size_t, Stream);
int cuMemAllocAsync_ptsz(void **, size_t, Stream);
int cuMemAllocFromPoolAsync(void **, size_t, void *, Stream);
int cuMemFreeAsync(void *, Stream);
int cuMemFreeAsync_ptsz(void *, Stream);
int cuDeviceGetDefaultMemPool(void **, int);
int cuDeviceGetMemPool(void **, int);
int cuMemPoolCreate(void **, const PoolProperties *);
int cuMemPoolDestroy(void *);
int cuMemPoolGetAttribute(void *, int, void *);
int cuMemPoolSetAttribute(void *, int, void *);
int cuMemPoolSetAccess(void *, const int *, size_t);
int cuMemPoolTrimTo(void *, size_t);
int cuMemGetAddressRange_v2(void **, size_t *, void *);
int cuPointerGetAttribute(void *, int, void *);
int cuPointerGetAttributes(unsigned, int *, void **, void *);
int cuMemRetainAllocationHandle(uint64_t *, void *);
int cuIpcGetMemHandle(IpcHandle *, void *);
int cuIpcOpenMemHandle(void **, IpcHandle, unsigned);
int cuIpcOpenMemHandle_v2(void **, IpcHandle, unsigned);
int cuIpcCloseMemHandle(void *);
int cuMemcpyHtoD_v2(void *, const void *, size_t);
int cuMemcpyDtoH_v2(void *, const void *, size_t);
int cuEventCreate(void **, unsigned);
int cuEventRecord(void *, Stream);
int cuStreamWaitEvent(Stream, void *, unsigned);
int cuCtxCreate_v2(void **, unsigned, int);
int cuCtxDestroy_v2(void *);
int cuCtxEnablePeerAccess(void *, unsigned);
int cuDevicePrimaryCtxReset_v2(int);
int cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxGetState(int, unsigned *, int *);

int reset_with_no_hook(int);
void ebbflow_standin_fail(uint64_t, int);
int ebbflow_standin_cancel_failure(void);
void ebbflow_standin_usage(uint64_t[9]);

/* How many stream-ordered allocations and frees have reached the driver of more_driver.c. */
extern int reached_driver;
