// Exit and fork, on any device. Usage: process DEVICE RUNS
#include <ebbflow.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "check.h"

static const char* device;

// They are made before the driver loads, and so are destroyed after it has shut down.
static ebbflow::buffer<char> global;
static struct Mirror {
  ebbflow_synced* synced = nullptr;
  ~Mirror() { ebbflow_synced_destroy(synced); }
} mirror;

// Passes if `child` exits with 0 and writes nothing to stderr.
template <class Child>
static void in_child(Child child) {
  int errors[2], status;
  OK(pipe(errors));
  const pid_t id = fork();
  if (id == 0) {
    alarm(60);
    dup2(errors[1], 2);
    child();
    exit(0);
  }
  close(errors[1]);
  char text[1000] = "";
  const ssize_t written = read(errors[0], text, sizeof text - 1);
  fputs(text, stderr);
  CHECK(waitpid(id, &status, 0) == id && status == 0 && written == 0);
  close(errors[0]);
}

static void leave_work_queued() {
  thread_local ebbflow::buffer<char> local;
  ebbflow::pool pool(device);
  ebbflow_host_pool* pinned;
  ebbflow_stream stream;
  ebbflow_guard* guard;
  void* pointer;
  OK(ebbflow_stream_create(pool, &stream));
  global = ebbflow::buffer<char>(pool, 4 * MIB, stream);
  local = ebbflow::buffer<char>(pool, MIB, stream);
  global.fill(1);
  local.fill(2);
  OK(ebbflow_host_pool_create_pinned(pool, nullptr, &pinned));
  OK(ebbflow_synced_create(pinned, MIB, &mirror.synced));
  ebbflow_host_pool_release(pinned);
  OK(ebbflow_synced_open_host(mirror.synced, EBBFLOW_WRITE, 0, MIB, &guard, &pointer));
  ebbflow_guard_close(guard);
  OK(ebbflow_synced_prefetch_to_device(mirror.synced, 0, MIB, pool, stream));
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
    in_child([&] {
      FAILS(FORKED, ebbflow_free(pool, block, nullptr));
      FAILS(FORKED, ebbflow_host_free(pinned, host));
      FAILS(FORKED, ebbflow_alloc(pool, 512, nullptr, &out));
      ebbflow_host_pool_release(pinned);
      ebbflow_pool_release(pool);
      OK(ebbflow_default_host_pool(0, &plain));
      OK(ebbflow_host_alloc(plain, 512, &out));
    });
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
  // These children are forked before first use, and so work normally.
  for (int run = 0; run < atoi(arguments[2]); run++) in_child(leave_work_queued);
  a_buffer_keeps_its_pool_alive();
  a_forked_child_leaves_the_parent_alone();
  leave_work_queued();
  return 0;
}
