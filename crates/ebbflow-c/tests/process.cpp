// Exit and fork, on any device. Usage: process DEVICE RUNS
#include <dlfcn.h>
#include <ebbflow.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "check.h"

static const char* device;

// Only the stand-in driver counts them.
static uint64_t driver_calls() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* usage = driver ? dlsym(driver, "ebbflow_standin_usage") : nullptr;
  uint64_t figures[9] = {};
  if (usage) reinterpret_cast<void (*)(uint64_t*)>(usage)(figures);
  return figures[8];
}

// It is made before the driver loads, and so is destroyed after that has shut down.
static struct Globals {
  ebbflow::buffer<char> buffer;
  ebbflow_synced* mirror = nullptr;

  ~Globals() {
    if (!mirror) return;
    const uint64_t before = driver_calls();
    ebbflow_synced_destroy(mirror);
    buffer = {};
    CHECK(driver_calls() == before);
  }
} globals;

// Forks, and returns true in the child. The parent requires that it exits with 0 and writes nothing to stderr.
static bool is_child() {
  int errors[2], status;
  OK(pipe(errors));
  const pid_t id = fork();
  if (id == 0) {
    alarm(60);
    dup2(errors[1], 2);
    return true;
  }
  close(errors[1]);
  char text[1000] = "";
  const ssize_t written = read(errors[0], text, sizeof text - 1);
  fputs(text, stderr);
  CHECK(waitpid(id, &status, 0) == id && status == 0 && written == 0);
  close(errors[0]);
  return false;
}

static void leave_work_queued(bool exits) {
  thread_local ebbflow::buffer<char> local;
  ebbflow::pool pool(device);
  ebbflow_host_pool* pinned;
  ebbflow_stream stream;
  ebbflow_guard* guard;
  void* pointer;
  OK(ebbflow_stream_create(pool, &stream));
  globals.buffer = ebbflow::buffer<char>(pool, 4 * MIB, stream);
  local = ebbflow::buffer<char>(pool, MIB, stream);
  globals.buffer.fill(1);
  local.fill(2);
  OK(ebbflow_host_pool_create_pinned(pool, nullptr, &pinned));
  OK(ebbflow_synced_create(pinned, MIB, &globals.mirror));
  ebbflow_host_pool_release(pinned);
  OK(ebbflow_synced_open_host(globals.mirror, EBBFLOW_WRITE, 0, MIB, &guard, &pointer));
  ebbflow_guard_close(guard);
  OK(ebbflow_synced_prefetch_to_device(globals.mirror, 0, MIB, pool, stream));
  if (exits) exit(0);
}

static void a_buffer_keeps_its_pool_alive() {
  ebbflow::buffer<char> kept(ebbflow::pool(device), 4096), moved;
  moved = std::move(kept);
  moved.fill(1);
  CHECK(kept.empty() && moved.size() == 4096);
  try {
    ebbflow::buffer<double> wraps(ebbflow::pool(device), SIZE_MAX / 8 + 2);
    CHECK(false);
  } catch (const ebbflow::out_of_memory&) {
  }
}

static void a_forked_child_leaves_the_parent_alone() {
  ebbflow_pool* pool;
  ebbflow_host_pool *pinned, *plain;
  void *host, *out;
  OK(ebbflow_pool_create(device, nullptr, &pool));
  OK(ebbflow_host_pool_create_pinned(pool, nullptr, &pinned));
  OK(ebbflow_default_host_pool(0, &plain));
  OK(ebbflow_host_alloc(pinned, 16 * MIB, &host));
  memset(host, 8, 16 * MIB);
  void* block = filled(pool, 64 * MIB, 7, nullptr);

  // This thread is often inside the pool's locks.
  std::atomic<bool> done(false);
  std::thread busy([&] {
    while (!done) ebbflow::buffer<char>(pool, 512);
  });
  for (int i = 0; i < 20; i++) {
    if (is_child()) {
      FAILS(FORKED, ebbflow_free(pool, block, nullptr));
      FAILS(FORKED, ebbflow_host_free(pinned, host));
      FAILS(FORKED, ebbflow_alloc(pool, 512, nullptr, &out));
      ebbflow_host_pool_release(pinned);
      ebbflow_pool_release(pool);
      OK(ebbflow_default_host_pool(0, &plain));
      OK(ebbflow_host_alloc(plain, 512, &out));
      exit(0);
    }
  }
  done = true;
  busy.join();
  CHECK(all_are(host, 16 * MIB, 8) && device_has(pool, block, MIB, 7, nullptr));
  ebbflow_host_pool_release(pinned);
  ebbflow_pool_release(pool);
}

int main(int count, char** arguments) {
  CHECK(count == 3);
  device = arguments[1];
  // These children are forked before first use, and so work normally. Half call exit, and half return.
  for (int run = 0; run < 2 * atoi(arguments[2]); run++) {
    if (is_child()) {
      leave_work_queued(run % 2);
      return 0;
    }
  }
  a_buffer_keeps_its_pool_alive();
  a_forked_child_leaves_the_parent_alone();
  leave_work_queued(false);
  return 0;
}
