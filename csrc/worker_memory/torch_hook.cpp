#include "worker_memory/torch_hook.h"

#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>

#include "os/symbols.h"
#include "worker_memory/allocator.h"

namespace shmpool::worker_memory {

// These have external linkage, or the compiler would assume that it knows every subclass.
// NOLINTBEGIN(misc-use-internal-linkage)
namespace c10 {

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  uint64_t device;  // with its padding; only ever copied from one of torch's own
  // Like the original it is not trivial, which decides how a function returns it.
  ~DataPtr() {}  // NOLINT(modernize-use-equals-default)
};

struct Allocator {
  virtual ~Allocator() = default;
  virtual DataPtr allocate(size_t size) = 0;
  [[nodiscard]] virtual bool is_simple_data_ptr(const DataPtr& pointer) const = 0;
  [[nodiscard]] virtual Deleter raw_deleter() const = 0;
  virtual void copy_data(void* destination, const void* source, size_t size) const = 0;
};

}  // namespace c10
// NOLINTEND(misc-use-internal-linkage)

namespace {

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
  c10::Allocator* allocator;
  c10::Deleter deleter;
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

struct Hook final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = worker_memory::allocate(size, Contents::kAny);
    if (data != nullptr) {
      stock.report_new(stock.reporter, data, size);
    } else {
      data = stock.allocator->allocate(size).data;
    }
    return {.data = data, .deleter = delete_any, .context = data, .device = stock.device};
  }
  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return stock.allocator->is_simple_data_ptr(pointer);
  }
  [[nodiscard]] c10::Deleter raw_deleter() const override { return delete_any; }
  void copy_data(void* destination, const void* source, size_t size) const override {
    stock.allocator->copy_data(destination, source, size);
  }
};

// Calls nothing, since a call through the wrong entry could do anything.
bool has_known_virtual_functions(const c10::Allocator* allocator) {
  // A table starts with an offset and the type, and a destructor takes two entries.
  constexpr int kFirst = 2;
  enum Entry : uint8_t { kAllocate = kFirst + 2, kIsSimple, kRawDeleter, kCopyData, kEntries };
  const auto* base = exported<void* const>("_ZTVN3c109AllocatorE");
  const auto* is_simple = exported<void>("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE");
  const auto* own = *reinterpret_cast<void* const* const*>(allocator) - kFirst;
  // In the base class, allocate and copy_data are the two that are pure.
  return os::symbol_size(static_cast<const void*>(base)) == kEntries * sizeof(void*) &&
         base[kAllocate] == base[kCopyData] && base[kRawDeleter] != base[kCopyData] &&
         base[kIsSimple] == is_simple && own[kIsSimple] == is_simple;
}

// Has torch allocate once, to see that it fills in a DataPtr as we would. Returns the device.
uint64_t round_trip(c10::Allocator& allocator) {
  constexpr uint64_t kUntouched = 0xa5a5a5a5a5a5a5a5;
  std::array<uint64_t, 32> words{};  // with room for a DataPtr that has grown
  volatile uint64_t* const word = words.data();
  std::fill_n(word, words.size(), kUntouched);
  const auto* made = new (words.data()) c10::DataPtr(allocator.allocate(kSmallest));
  const bool known = made->data != nullptr && made->context == made->data &&
                     made->deleter == allocator.raw_deleter() &&
                     std::all_of(word + (sizeof(c10::DataPtr) / sizeof(uint64_t)),
                                 word + words.size(), [](uint64_t w) { return w == kUntouched; });
  if (!known) throw Unfit("its c10::DataPtr has a layout that shmpool does not know");
  made->deleter(made->context);
  return made->device;
}

void install() {
  // Never destroyed: storages point at it until the exit.
  static auto* const hook = new Hook;  // NOLINT(misc-const-correctness)
  const auto current = exported<c10::Allocator*()>("_ZN3c1015GetCPUAllocatorEv");
  if (current() == hook) return;
  c10::Allocator* own = exported<c10::Allocator*()>("_ZN3c1022GetDefaultCPUAllocatorEv")();
  if (current() != own) throw Unfit("another library has replaced its allocator");
  if (!has_known_virtual_functions(own)) {
    throw Unfit("its c10::Allocator has a layout that shmpool does not know");
  }
  stock = {.allocator = own,
           .deleter = own->raw_deleter(),
           .device = round_trip(*own),
           .reporter = exported<void*()>("_ZN3c1025profiledCPUMemoryReporterEv")(),
           .report_new =
               exported<void(void*, void*, size_t)>("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm"),
           .report_delete =
               exported<void(void*, void*)>("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv")};
  // The lowest priority, so that a library which sets its own allocator later still can.
  exported<void(c10::Allocator*, uint8_t)>("_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh")(hook, 0);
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
