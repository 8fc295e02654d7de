/* A synced buffer and a block as cl_mem, for a kernel on the caller's own queue. */
#include <ebbflow.h>

#include "driver.h"

void *clCreateCommandQueue(void *, void *, uint64_t, int *);
void *clCreateProgramWithSource(void *, unsigned, const char **, const size_t *, int *);
int clBuildProgram(void *, unsigned, void **, const char *, void *, void *);
void *clCreateKernel(void *, const char *, int *);
int clSetKernelArg(void *, unsigned, size_t, const void *);
int clEnqueueNDRangeKernel(void *, void *, unsigned, size_t *, size_t *, size_t *, unsigned, void *, void *);
int clReleaseMemObject(void *);

#define CL(name, ...) ((__typeof__(name) *)symbol_of("libOpenCL.so.1", #name))(__VA_ARGS__)

int main(void) {
  const char *source =
      "kernel void add(global uchar *to, global uchar *from, ulong at) { to[get_global_id(0)] += from[at]; }";
  ebbflow_pool *owner, *pool;
  ebbflow_host_pool *plain;
  ebbflow_synced *data;
  ebbflow_guard *guard;
  void *context, *device, *at, *to, *from;
  size_t count = 1000, offset;
  OK(ebbflow_pool_create("opencl:0", NULL, &owner));
  OK(ebbflow_pool_cl_context(owner, &context, &device));
  FAILS(INVALID_ARGUMENT, ebbflow_pool_create_opencl(NULL, device, NULL, &pool));
  OK(ebbflow_pool_create_opencl(context, device, NULL, &pool));
  void *queue = CL(clCreateCommandQueue, context, device, 0, NULL);
  void *program = CL(clCreateProgramWithSource, context, 1, &source, NULL, NULL);
  OK(CL(clBuildProgram, program, 1, &device, "", NULL, NULL));
  void *kernel = CL(clCreateKernel, program, "add", NULL);

  OK(ebbflow_host_pool_create(NULL, &plain));
  OK(ebbflow_synced_create(plain, count, &data));
  OK(ebbflow_synced_open_host(data, EBBFLOW_OVERWRITE, 0, count, &guard, &at));
  memset(at, 1, count);
  FAILS(INVALID_ARGUMENT, ebbflow_guard_cl_mem(guard, &to, NULL));
  ebbflow_guard_close(guard);

  void *block = filled(pool, 16, 0, queue);
  OK(ebbflow_fill(pool, (char *)block + 3, 1, "\2", 1, queue));
  OK(ebbflow_cl_mem(pool, (char *)block + 3, 1, &from, &offset));
  OK(ebbflow_synced_open_device(data, EBBFLOW_WRITE, 0, count, pool, queue, &guard, &at));
  OK(ebbflow_guard_cl_mem(guard, &to, NULL));
  OK(CL(clSetKernelArg, kernel, 0, sizeof to, &to));
  OK(CL(clSetKernelArg, kernel, 1, sizeof from, &from));
  OK(CL(clSetKernelArg, kernel, 2, sizeof offset, &offset));
  OK(CL(clEnqueueNDRangeKernel, queue, kernel, 1, NULL, &count, NULL, 0, NULL, NULL));
  ebbflow_guard_close(guard);
  OK(CL(clReleaseMemObject, from));
  OK(ebbflow_free(pool, block, queue));

  OK(ebbflow_synced_open_host(data, EBBFLOW_READ, 0, count, &guard, &at));
  CHECK(all_are(at, count, 3));
  ebbflow_guard_close(guard);
  OK(ebbflow_synced_open_device(data, EBBFLOW_READ, 5, 1, pool, queue, &guard, &at));
  FAILS(INVALID_ARGUMENT, ebbflow_guard_cl_mem(guard, &to, NULL));
  OK(ebbflow_guard_cl_mem(guard, &to, &offset));
  CHECK(to != NULL && offset % 256 == 5);
  ebbflow_guard_close(guard);
  ebbflow_synced_destroy(data);
  ebbflow_host_pool_release(plain);
  ebbflow_pool_release(pool);
  ebbflow_pool_release(owner);
  return 0;
}
