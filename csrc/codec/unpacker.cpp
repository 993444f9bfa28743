#include "codec/unpacker.h"

namespace shmpool {
namespace {

int64_t take_number(std::string_view& table) {
  const auto number = from_bytes<int64_t>(table);
  table.remove_prefix(sizeof number);
  return number;
}

}  // namespace

bool Unpacker::take(std::string_view bytes) {
  const auto [address, handle] = from_bytes<AddressedHandle>(bytes);
  const auto pool = Pool::find(address.pool_id);
  if (!pool) return false;
  for (Block& block : pool->receive(handle)) blocks_.push_back(hold_of(std::move(block)));
  ++handles_taken;
  return true;
}

py::tuple Unpacker::open(const py::bytes& envelope, const py::list& dtypes,
                         const py::list& fallback, const py::object& as_value) const {
  std::string_view text = envelope;
  py::object buffer = envelope;
  if (text.empty()) {
    const auto bytes = blocks_.at(blocks_.size() - 1)->bytes();
    text = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
    buffer = to_python(blocks_.back());
  }
  const auto length = from_bytes<int64_t>(text);
  invariant(std::cmp_less_equal(length, text.size()), "an envelope holds its table");
  std::string_view table = text.substr(0, length).substr(sizeof length);
  py::list views;
  while (!table.empty()) views.append(next_view(table, dtypes, fallback, as_value));
  const py::slice pickle(length, std::ssize(text), 1);
  return py::make_tuple(views, py::memoryview(buffer)[pickle]);
}

void Unpacker::let_go() {
  given_.assign(blocks_.begin(), blocks_.end());
  blocks_.clear();
}

uint64_t Unpacker::held_bytes() const {
  uint64_t total = 0;
  for (const auto& given : given_) {
    if (const Hold block = given.lock()) total += block->bytes().size();
  }
  return total;
}

py::object Unpacker::storage_of(int64_t source, const py::list& fallback) const {
  if (source >= 0) return storage_on(blocks_.at(source));
  if (source != kNoBytes) return fallback[kFirstFallback - source];
  return Torch::get().storage_type(py::arg("device") = Torch::get().cpu);
}

py::object Unpacker::next_view(std::string_view& table, const py::list& dtypes,
                               const py::list& fallback, const py::object& as_value) const {
  const int64_t source = take_number(table);
  const int64_t offset = take_number(table);
  const int64_t form = take_number(table);
  const int64_t axes = take_number(table);
  const py::tuple shape(axes);
  const py::tuple strides(axes);
  for (int64_t axis = 0; axis < axes; ++axis) {
    shape[axis] = take_number(table);
    strides[axis] = take_number(table);
  }
  if (form == kBlockForm) return to_python(blocks_.at(source));
  if (form == kValueForm) return as_value(to_python(blocks_.at(source)), shape[0]);
  if (form == kStorageForm) return storage_of(source, fallback);

  const Torch& torch = Torch::get();
  const py::object dtype = dtypes[form];
  const int64_t item_size = as_int(torch.itemsize.of(dtype));
  const py::int_ start(offset / item_size);
  // The first tensor on a block can come with its storage, which is much quicker.
  if (const Hold block = source >= 0 ? blocks_.at(source) : nullptr;
      block != nullptr && block->bytes().size() % item_size == 0 &&
      BlockObject::at(block->bytes().data()) == nullptr) {
    const py::object flat = tensor_on(block, dtype);
    const bool is_whole = axes == 1 && as_int(strides[0]) == 1 &&
                          std::cmp_equal(as_int(shape[0]) * item_size, block->bytes().size());
    return is_whole ? flat : torch.as_strided.call(flat, shape, strides, start);
  }
  const py::object tensor = torch.empty(0, py::arg("dtype") = dtype, py::arg("device") = torch.cpu);
  return torch.set.call(tensor, storage_of(source, fallback), start, shape, strides);
}

}  // namespace shmpool
