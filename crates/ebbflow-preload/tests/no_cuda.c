/* A process that never uses CUDA. It prints the libraries that it has loaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>

#include "../../ebbflow-c/tests/check.h"

static int print(struct dl_phdr_info *object, size_t, void *) { return puts(object->dlpi_name) < 0; }

int main(void) {
  CHECK(!dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") && dlerror());
  CHECK(!dlsym(dlopen("libc.so.6", RTLD_NOW), "cuMemAlloc_v2") && dlerror());
  CHECK(dlsym(RTLD_DEFAULT, "puts") == (void *)puts && !dlerror());
  /* The next after this program is the preloaded one. Seen from that library it would be libc's. */
  CHECK(dlsym(RTLD_NEXT, "dlsym") == (void *)dlsym);
  return dl_iterate_phdr(print, NULL);
}
