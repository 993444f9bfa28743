#include "pool/table.h"

#include <memory>
#include <tuple>

namespace shmpool {

Table::~Table() {
  for (const auto& mapping : mappings_) delete mapping.load();
}

void Table::expose(uint64_t size) const {
  uint64_t exposed = exposed_;
  if (size <= exposed) return;
  auto& mapping = mappings_.at(level(size));
  if (const os::Mapping* none = mapping; none == nullptr) {
    auto made = std::make_unique<os::Mapping>(file_, offset_, kFirstSize << level(size),
                                              os::Placement::kGuarded, &spare_);
    if (mapping.compare_exchange_strong(none, made.get())) std::ignore = made.release();
  }
  mapping.load()->expose(size);
  while (exposed < size && !exposed_.compare_exchange_weak(exposed, size)) {
  }
}

}  // namespace shmpool
