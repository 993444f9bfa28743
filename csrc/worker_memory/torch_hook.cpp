// Makes torch take a worker's large tensors from worker_memory::allocate, through
// c10::SetCPUAllocator. The extension does not link libtorch, so this repeats the layout of two of
// its classes, and checks them against the loaded library before it relies on them.
// Locking: calls of hook_torch() must not overlap. The allocator has no state that changes.
#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>
#include <vector>

#include "os/os.h"
#include "worker_memory/allocator.h"

namespace shmpool::worker_memory {
namespace {

using Deleter = void (*)(void*);

// The layout of c10::DataPtr.
struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  uint64_t device;  // with its padding; only ever copied from one of torch's own
  // Like the original it is not trivial, which decides how a function returns it.
  ~DataPtr() {}  // NOLINT(modernize-use-equals-default)
};

// A c10::Allocator has no data, only a pointer to the first function of this table.
enum Entry : uint8_t {
  kOffset,
  kType,
  kDestructor,
  kDeletingDestructor,
  kAllocate,
  kIsSimple,
  kRawDeleter,
  kCopyData,
  kKnown
};

struct TorchAllocator {
  void* const* functions;

  [[nodiscard]] void* const* table() const { return functions - kDestructor; }
  DataPtr allocate(size_t size) {
    return reinterpret_cast<DataPtr (*)(TorchAllocator*, size_t)>(table()[kAllocate])(this, size);
  }
  Deleter raw_deleter() {
    return reinterpret_cast<Deleter (*)(TorchAllocator*)>(table()[kRawDeleter])(this);
  }
};

struct Unfit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename Type>
Type* exported(const char* name) {
  void* symbol = os::find_symbol("libc10.so", name);  // NOLINT(misc-const-correctness)
  if (symbol == nullptr) throw Unfit(std::string("no loaded libc10.so exports ") + name);
  return reinterpret_cast<Type*>(symbol);
}

// Torch's own allocator, and the object through which it reports to the memory profiler.
struct Stock {
  TorchAllocator* allocator;
  Deleter deleter;
  uint64_t device;
  void* reporter;
  void (*report_new)(void* reporter, void* data, size_t size);
  void (*report_delete)(void* reporter, void* data);
} stock;

// It goes by the address, because raw_deallocate also brings it memory from before the hook.
void delete_any(void* data) {
  if (size_of(data) == 0) {
    stock.deleter(data);
  } else {
    stock.report_delete(stock.reporter, data);
    release(data);
  }
}

DataPtr allocate_tensor(TorchAllocator* /*self*/, size_t size) {
  void* data = allocate(size, Contents::kAny);
  if (data != nullptr) {
    stock.report_new(stock.reporter, data, size);
  } else {
    data = stock.allocator->allocate(size).data;
  }
  return {.data = data, .deleter = delete_any, .context = data, .device = stock.device};
}

Deleter tensor_deleter(TorchAllocator* /*self*/) { return delete_any; }

// A copy of torch's own table, with two functions replaced. Nothing is called here, since a call
// through the wrong entry could do anything.
std::vector<void*> hooked_table(const TorchAllocator& allocator) {
  const auto* base = exported<void* const>("_ZTVN3c109AllocatorE");
  const auto* is_simple = exported<void>("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE");
  const size_t entries = os::symbol_size(static_cast<const void*>(base)) / sizeof(void*);
  const auto* own = allocator.table();
  // In the base class, allocate and copy_data are the two that are pure. Newer releases append
  // functions, and where torch's allocator makes do with the base's, so does any other.
  if (entries < kKnown || base[kAllocate] != base[kCopyData] ||
      base[kRawDeleter] == base[kCopyData] || base[kIsSimple] != is_simple ||
      own[kIsSimple] != is_simple || !std::equal(base + kKnown, base + entries, own + kKnown)) {
    throw Unfit("its c10::Allocator has a layout that shmpool does not know");
  }
  std::vector<void*> table(own, own + entries);
  table[kAllocate] = reinterpret_cast<void*>(allocate_tensor);
  table[kRawDeleter] = reinterpret_cast<void*>(tensor_deleter);
  return table;
}

// Has torch allocate once, to see that it fills in a DataPtr as we would. Returns the device.
uint64_t round_trip(TorchAllocator& allocator) {
  constexpr uint64_t kUntouched = 0xa5a5a5a5a5a5a5a5;
  std::array<uint64_t, 32> words{};  // with room for a DataPtr that has grown
  volatile uint64_t* const word = words.data();
  std::fill_n(word, words.size(), kUntouched);
  const auto* made = new (words.data()) DataPtr(allocator.allocate(kSmallest));
  const bool known = made->data != nullptr && made->context == made->data &&
                     made->deleter == allocator.raw_deleter() &&
                     std::all_of(word + (sizeof(DataPtr) / sizeof(uint64_t)), word + words.size(),
                                 [](uint64_t w) { return w == kUntouched; });
  if (!known) throw Unfit("its c10::DataPtr has a layout that shmpool does not know");
  made->deleter(made->context);
  return made->device;
}

void install() {
  // Never destroyed: storages point at it until the exit.
  static auto* const hook = new TorchAllocator;
  static auto* const table = new std::vector<void*>;
  const auto current = exported<TorchAllocator*()>("_ZN3c1015GetCPUAllocatorEv");
  if (current() == hook) return;
  TorchAllocator* own = exported<TorchAllocator*()>("_ZN3c1022GetDefaultCPUAllocatorEv")();
  if (current() != own) throw Unfit("another library has replaced its allocator");
  *table = hooked_table(*own);
  hook->functions = table->data() + kDestructor;
  stock = {.allocator = own,
           .deleter = own->raw_deleter(),
           .device = round_trip(*own),
           .reporter = exported<void*()>("_ZN3c1025profiledCPUMemoryReporterEv")(),
           .report_new =
               exported<void(void*, void*, size_t)>("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm"),
           .report_delete =
               exported<void(void*, void*)>("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv")};
  // The lowest priority, so that a library which sets its own allocator later still can.
  exported<void(TorchAllocator*, uint8_t)>("_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh")(hook, 0);
  if (current() != hook) throw Unfit("its allocator was set with a higher priority");
}

}  // namespace

std::optional<std::string> hook_torch() {
  try {
    install();
    return {};
  } catch (const Unfit& reason) {
    return reason.what();
  }
}

}  // namespace shmpool::worker_memory
