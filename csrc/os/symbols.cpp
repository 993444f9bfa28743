// What a library that is already loaded exports, so that it can be called without being linked.
#include <dlfcn.h>
#include <link.h>

#include "os/os.h"

namespace shmpool::os {

void* find_symbol(const char* library, const char* name) {
  // The handle stays open, which keeps the symbol's address valid.
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

uint64_t symbol_size(const void* address) {
  Dl_info info{};
  void* entry = nullptr;
  if (dladdr1(address, &info, &entry, RTLD_DL_SYMENT) == 0 || entry == nullptr) return 0;
  return static_cast<const ElfW(Sym)*>(entry)->st_size;
}

}  // namespace shmpool::os
