// Turns the blocks and the table of one message back into views. packer.h gives the format.
// Locking: the GIL.
#include "bindings/packer.h"

namespace shmpool {
namespace {

class Table {
 public:
  explicit Table(std::string_view envelope) : rest_(envelope) {
    length_ = next();
    invariant(length_ <= envelope.size(), "an envelope holds its table");
    rest_.remove_suffix(envelope.size() - length_);
  }

  int64_t next() {
    const auto number = from_bytes<int64_t>(rest_);
    rest_.remove_prefix(sizeof number);
    return number;
  }
  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] uint64_t length() const { return length_; }

 private:
  std::string_view rest_;
  uint64_t length_;
};

class Unpacker {
 public:
  // Takes over the blocks of a handle, or returns false if its pool is not attached.
  bool take(std::string_view bytes) {
    const auto [address, handle] = from_bytes<AddressedHandle>(bytes);
    const auto pool = Pool::find(address.pool_id);
    if (!pool) return false;
    for (Block& block : pool->receive(handle)) blocks_.push_back(hold_of(std::move(block)));
    ++handles_taken;
    return true;
  }

  // Returns the views, and the pickle that names them. It can be called again until let_go().
  // `as_value` makes a value of a block and a number of bytes.
  [[nodiscard]] py::tuple open(const py::bytes& envelope, const py::list& dtypes,
                               const py::list& fallback, const py::object& as_value) const {
    std::string_view text = envelope;
    py::object buffer = envelope;
    if (text.empty()) {
      const auto bytes = blocks_.at(blocks_.size() - 1)->bytes();
      text = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
      buffer = to_python(blocks_.back());
    }
    Table table(text);
    py::list views;
    while (!table.done()) views.append(next_view(table, dtypes, fallback, as_value));
    const py::slice pickle(static_cast<py::ssize_t>(table.length()), std::ssize(text), 1);
    return py::make_tuple(views, py::memoryview(buffer)[pickle]);
  }

  // From now on, only the views hold the blocks.
  void let_go() {
    given_.assign(blocks_.begin(), blocks_.end());
    blocks_.clear();
  }

  // The bytes of the blocks that the views still hold.
  [[nodiscard]] uint64_t held_bytes() const {
    uint64_t total = 0;
    for (const auto& given : given_) {
      if (const Hold block = given.lock()) total += block->bytes().size();
    }
    return total;
  }

  size_t handles_taken = 0;

 private:
  [[nodiscard]] py::object storage_of(int64_t source, const py::list& fallback) const {
    if (source >= 0) return storage_on(blocks_.at(source));
    if (source != kNoBytes) return fallback[kFirstFallback - source];
    return Torch::get().storage_type(py::arg("device") = Torch::get().cpu);
  }

  py::object next_view(Table& table, const py::list& dtypes, const py::list& fallback,
                       const py::object& as_value) const {
    const int64_t source = table.next();
    const int64_t offset = table.next();
    const int64_t form = table.next();
    const int64_t axes = table.next();
    const py::tuple shape(axes);
    const py::tuple strides(axes);
    for (int64_t axis = 0; axis < axes; ++axis) {
      shape[axis] = table.next();
      strides[axis] = table.next();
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
    const py::object tensor =
        torch.empty(0, py::arg("dtype") = dtype, py::arg("device") = torch.cpu);
    return torch.set.call(tensor, storage_of(source, fallback), start, shape, strides);
  }

  std::vector<Hold> blocks_;
  std::vector<std::weak_ptr<const Block>> given_;
};

}  // namespace

void bind_unpacker(const py::module_& module) {
  py::class_<Unpacker>(module, "Unpacker")
      .def(py::init())
      .def("take", &Unpacker::take)
      .def("open", &Unpacker::open)
      .def("let_go", &Unpacker::let_go)
      .def("held_bytes", &Unpacker::held_bytes)
      .def_readonly("handles_taken", &Unpacker::handles_taken);
}

}  // namespace shmpool
