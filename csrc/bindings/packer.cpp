#include "bindings/packer.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "worker_memory/collate_blocks.h"

namespace shmpool {
namespace {

// A longer envelope of a batch travels in a block, so that its record is always short.
constexpr uint64_t kLongestInlineEnvelope = 1 << 10;

// A span this short weighs less than a tensor object, so its gaps do not matter.
constexpr uint64_t kShortSpan = 256;

Strided run_of(Range range) {
  return {.offset = range.offset, .item_size = range.size, .axes = {}};
}

bool is_plain(py::handle tensor) {
  const Torch& torch = Torch::get();
  return is_true(torch.is_cpu.of(tensor)) && torch.layout.of(tensor).is(torch.strided) &&
         !is_true(torch.is_nested.of(tensor)) && !is_true(torch.requires_grad.of(tensor)) &&
         !is_true(torch.is_quantized.of(tensor)) && !is_true(torch.is_conj.call(tensor)) &&
         !is_true(torch.is_neg.call(tensor));
}

bool is_storage(py::handle object) {
  return py::type::handle_of(object).is(Torch::get().storage_type);
}

uint64_t distinct_bytes(const Strided& part) {
  uint64_t total = part.item_size;
  for (const auto& axis : part.axes) total *= axis.stride == 0 ? 1 : axis.size;
  return total;
}

}  // namespace

py::object Packer::reduce(py::handle object) {
  const Torch& torch = Torch::get();
  const py::handle type = py::type::handle_of(object);
  if (takes_tensors_ && type.is(torch.tensor_type) && is_plain(object))
    return add(tensor_view(object));
  if (is_storage(object) && torch.device.of(object).equal(torch.cpu)) {
    return add({.keeper = py::reinterpret_borrow<py::object>(object),
                .part = run_of({.offset = 0, .size = torch.size(object)}),
                .form = kStorageForm});
  }
  if (type.is(torch.block_type)) {
    sources_.push_back({.block = object.cast<BlockObject&>().block});
    return add({.keeper = {}, .part = {}, .form = kBlockForm, .source = std::ssize(sources_) - 1});
  }
  if (type.is(torch.array_type) || torch.is_tensor_type(type)) return reduce_other_(this, object);
  return py::reinterpret_borrow<py::object>(Py_NotImplemented);
}

py::object Packer::add(View view) {
  views_.push_back(std::move(view));
  return py::make_tuple(view_, py::make_tuple(views_.size() - 1));
}

Packer::View Packer::tensor_view(py::handle tensor) {
  const Torch& torch = Torch::get();
  const py::object dtype = torch.dtype.of(tensor);
  const py::object shape = torch.shape.of(tensor);
  const py::object strides = torch.stride.call(tensor);
  const int64_t item_size = as_int(torch.itemsize.of(dtype));
  View view{.keeper = torch.untyped_storage.call(tensor), .part = {}, .form = 0};
  view.part.item_size = item_size;
  view.part.offset = as_int(torch.storage_offset.call(tensor)) * item_size;
  view.part.axes.resize(PyTuple_Size(shape.ptr()));
  for (Py_ssize_t position = 0; auto& axis : view.part.axes) {
    axis.size = as_int(PyTuple_GetItem(shape.ptr(), position));
    axis.stride = as_int(PyTuple_GetItem(strides.ptr(), position++)) * item_size;
  }
  const auto count = static_cast<int64_t>(dtypes.size());
  while (view.form < count && PyList_GetItem(dtypes.ptr(), view.form) != dtype.ptr()) ++view.form;
  if (view.form == count) dtypes.append(dtype);
  return view;
}

size_t Packer::add_array(py::handle array) {
  const auto numpy = py::reinterpret_borrow<py::array>(array);
  View view{.keeper = numpy, .part = {}, .form = kBlockForm};
  view.part.item_size = numpy.itemsize();
  for (py::ssize_t axis = 0; axis < numpy.ndim(); ++axis)
    view.part.axes.push_back({.size = numpy.shape(axis), .stride = numpy.strides(axis)});
  views_.push_back(std::move(view));
  return views_.size() - 1;
}

void Packer::write(py::handle chunk) {
  chunks_.emplace_back(checked(PyBytes_FromObject(chunk.ptr())));
  pickled_bytes += py::len(chunks_.back());
}

py::bytes Packer::pickle() const { return py::bytes().attr("join")(chunks_); }

// The views of each storage, and each array by itself.
std::vector<Packer::Group> Packer::groups() {
  std::vector<Group> found;
  std::unordered_map<PyObject*, size_t> positions;
  for (View& view : views_) {
    if (!view.keeper) continue;
    const auto [entry, is_new] = positions.try_emplace(view.keeper.ptr(), found.size());
    if (is_new) found.emplace_back();
    found[entry->second].push_back(&view);
  }
  return found;
}

// `base` is the byte of the storage with which the source begins.
void Packer::assign(std::span<View* const> views, Source source, uint64_t base) {
  for (View* view : views) {
    view->source = std::ssize(sources_);
    view->part.offset -= base;
  }
  if (source.part) own_bytes_ += source.part->nbytes();
  sources_.push_back(std::move(source));
}

void Packer::share(const Group& group, py::object& pool, const py::object& find_pool) {
  const py::object& storage = group[0]->keeper;
  BlockObject* object = BlockObject::behind(storage);
  if (object == nullptr && !is_true(Torch::get().is_shared(storage))) {
    if (!pool) pool = find_pool();
    if (!pool.is_none() && move_into(pool.cast<Pool&>(), storage))
      object = BlockObject::behind(storage);
  }
  if (object != nullptr) {
    object->for_one_batch = false;
    assign(group, {.block = object->block});
    return;
  }
  for (View* view : group) view->source = kFirstFallback - static_cast<int64_t>(fallback.size());
  fallback.append(storage);
}

void Packer::plan_moves(const py::object& find_pool) {
  py::object pool;
  for (const Group& group : groups()) {
    if (Torch::get().size(group[0]->keeper) > 0) share(group, pool, find_pool);
  }
}

void Packer::plan_copies(const py::object& find_pool, const py::object& is_torchs) {
  const Torch& torch = Torch::get();
  py::object pool;
  for (Group& group : groups()) {
    const py::object keeper = group[0]->keeper;
    if (!is_storage(keeper)) {
      plan_array(group);
      continue;
    }
    std::erase_if(group, [](const View* view) { return view->part.nbytes() == 0; });
    if (group.empty()) continue;
    const BlockObject* object = BlockObject::behind(keeper);
    if (object != nullptr ? !object->for_one_batch
                          : is_true(torch.is_shared(keeper)) && is_true(is_torchs(keeper))) {
      share(group, pool, find_pool);
      continue;
    }
    const bool in_place =
        object != nullptr
            ? plan_in_place(group, object->block, Made::kShared)
            : plan_in_place(group, collate_blocks::find(torch.address(keeper)), Made::kPrivate);
    if (!in_place && !plan_spans(group)) share(group, pool, find_pool);
  }
  for (View& view : views_) view.keeper = {};
}

// A block that the worker made is sent whole, so the views must see at least half of it.
bool Packer::plan_in_place(const Group& group, const std::optional<Block>& block, Made made) {
  if (!block) return false;
  const Range whole{.offset = 0, .size = block->bytes().size()};
  uint64_t seen = 0;
  for (const View* view : group) {
    if (view->part.span().end() > whole.size) return false;
    seen += distinct_bytes(view->part);
  }
  if (2 * seen < whole.size) return false;
  assign(group, {.block = block, .part = run_of(whole), .made = made});
  return true;
}

void Packer::plan_array(const Group& group) {
  const auto array = py::reinterpret_borrow<py::array>(group[0]->keeper);
  const bool dense = (static_cast<unsigned>(array.flags()) & unsigned{py::array::c_style}) != 0;
  if (!dense || !plan_in_place(group, collate_blocks::find(array.data()), Made::kPrivate))
    assign(group, {.part = group[0]->part, .keeper = array});
  for (View* view : group) view->part = {};
}

// Views whose spans overlap are copied together, and so still alias. If that would copy mostly
// gaps, each is compacted instead. Returns false if that would part elements that are one.
bool Packer::plan_spans(Group& group) {
  struct Run {
    std::span<View* const> views;
    Range span;
    uint64_t seen;
    [[nodiscard]] bool dense() const { return span.size <= std::max(2 * seen, kShortSpan); }
  };
  std::ranges::sort(group, {}, [](const View* view) { return view->part.offset; });
  std::vector<Run> runs;
  for (View* const& view : group) {
    const Range span = view->part.span();
    if (runs.empty() || span.offset >= runs.back().span.end())
      runs.push_back({.views = {&view, 0}, .span = span, .seen = 0});
    Run& run = runs.back();
    run.views = {run.views.data(), run.views.size() + 1};
    run.span.size = std::max(run.span.end(), span.end()) - run.span.offset;
    run.seen += distinct_bytes(view->part);
  }
  for (const Run& run : runs) {
    if (run.dense()) continue;
    std::vector<Strided> parts;
    for (const View* view : run.views) parts.push_back(view->part.in_memory_order());
    if (overlap(parts, run.span)) return false;
  }
  const py::object storage = group[0]->keeper;
  for (const Run& run : runs) {
    if (run.dense()) {
      const uint64_t base = run.span.offset / Heap::kAlignment * Heap::kAlignment;
      const Range copied{.offset = base, .size = run.span.end() - base};
      assign(run.views, {.part = run_of(copied), .keeper = storage}, base);
      continue;
    }
    for (View* view : run.views) {
      assign({&view, 1}, {.part = view->part.in_memory_order(), .keeper = storage});
      view->part = view->part.compacted();
    }
  }
  return true;
}

const std::byte* Packer::start_of(const Source& source) {
  if (source.block) return source.block->bytes().data();
  if (!is_storage(source.keeper)) {
    return static_cast<const std::byte*>(py::reinterpret_borrow<py::array>(source.keeper).data());
  }
  const std::byte* address = Torch::get().address(source.keeper);
  const uint64_t size = address != nullptr ? Torch::get().size(source.keeper) : 0;
  if (const uint64_t end = source.part ? source.part->span().end() : 0; end > size) {
    throw std::runtime_error("shmpool could not send a tensor that reaches to byte " +
                             std::to_string(end) + " of a storage with " + std::to_string(size) +
                             " bytes. Was the storage resized or freed?");
  }
  return address;
}

bool Packer::fill(Pool& pool, std::optional<uint64_t> spare) {
  struct Copy {
    Source* source;
    Strided part;
    const std::byte* from = nullptr;
  };
  std::vector<Copy> copies;
  std::vector<uint64_t> sizes;
  uncopied_bytes = copied_bytes = 0;
  for (Source& source : sources_) {
    if (source.block && source.part) {
      const std::byte* address = source.block->bytes().data();
      const bool let_go = source.made == Made::kShared
                              ? BlockObject::at(address) == nullptr
                              : !collate_blocks::find(address) && source.block->make_shared();
      if (let_go) source.part.reset();
    }
    if (source.part) {
      copies.push_back({.source = &source, .part = *source.part});
      sizes.push_back(source.part->nbytes());
      copied_bytes += sizes.back();
    } else if (source.block) {
      uncopied_bytes += source.block->bytes().size();
    }
  }
  if (envelope_size() > kLongestInlineEnvelope) sizes.push_back(envelope_size());

  std::vector<Block> blocks;
  blocks.reserve(sizes.size());
  for (uint64_t left = std::reduce(sizes.begin(), sizes.end()); const uint64_t size : sizes) {
    left -= size;
    std::optional<Block> block = spare ? pool.allocate_ahead(size, *spare + left, while_growing)
                                       : pool.allocate(size, while_growing);
    if (!block) return false;
    blocks.push_back(std::move(*block));
  }
  for (Copy& copy : copies) copy.from = start_of(*copy.source);
  while_copying(copied_bytes, [&] {
    for (auto block = blocks.begin(); const Copy& copy : copies)
      copy.part.gather(copy.from, (block++)->bytes().data());
  });
  for (auto block = blocks.begin(); const Copy& copy : copies) {
    copy.source->block.emplace(std::move(*block++));
    copy.source->part.reset();
    copy.source->keeper = {};
  }
  if (blocks.size() > copies.size()) envelope_.emplace(std::move(blocks.back()));
  return true;
}

uint64_t Packer::envelope_size() const {
  uint64_t numbers = 1;
  for (const View& view : views_) numbers += 4 + (2 * view.part.axes.size());
  return (numbers * sizeof(int64_t)) + pickled_bytes;
}

void Packer::write_envelope(std::byte* into, std::span<const int64_t> positions) const {
  const auto put = [&](auto number) {
    const auto value = static_cast<int64_t>(number);
    std::memcpy(std::exchange(into, into + sizeof value), &value, sizeof value);
  };
  put(envelope_size() - pickled_bytes);
  for (const View& view : views_) {
    put(view.source >= 0 ? positions[view.source] : view.source);
    put(view.source == kNoBytes ? 0 : view.part.offset);
    put(view.form);
    put(view.part.axes.size());
    for (const auto& axis : view.part.axes) {
      put(axis.size);
      put(axis.stride / static_cast<int64_t>(view.part.item_size));
    }
  }
  for (const std::string_view chunk : chunks_)
    std::memcpy(std::exchange(into, into + chunk.size()), chunk.data(), chunk.size());
}

py::tuple Packer::seal(const std::function<std::optional<Owner>(Pool&)>& owner_in) {
  // The blocks of each pool come together, and an envelope's block is the last of all.
  std::vector<const Block*> blocks;
  blocks.reserve(sources_.size() + 1);
  for (const Source& source : sources_) {
    invariant(source.block && !source.part, "a message is filled before it is sealed");
    if (source.block) blocks.push_back(&*source.block);
  }
  if (envelope_) blocks.push_back(&*envelope_);
  std::vector<int64_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t source) {
    const Pool* pool = blocks[source]->pool().get();
    return std::tuple(pool == blocks.back()->pool().get(), pool, source);
  });
  std::vector<int64_t> positions(blocks.size());
  std::vector<const Block*> sorted;
  for (const int64_t source : order) {
    positions[source] = std::ssize(sorted);
    sorted.push_back(blocks[source]);
  }

  const py::bytes envelope(nullptr, envelope_ ? 0 : envelope_size());
  write_envelope(envelope_ ? envelope_->bytes().data()
                           : reinterpret_cast<std::byte*>(PyBytes_AsString(envelope.ptr())),
                 positions);
  py::list handles;
  for (auto first = sorted.begin(); first != sorted.end();) {
    Pool& pool = *(*first)->pool();
    const auto last = std::find_if(
        first, sorted.end(), [&](const Block* block) { return block->pool().get() != &pool; });
    handles.append(to_bytes(AddressedHandle{.address = PoolAddress::of(pool),
                                            .handle = pool.send({first, last}, owner_in(pool))}));
    first = last;
  }
  return py::make_tuple(handles, envelope);
}

void bind_packer(const py::module_& module) {
  py::class_<Packer>(module, "Packer")
      .def(py::init<py::object, py::object, bool>())
      .def("reduce", &Packer::reduce)
      .def("add_array", &Packer::add_array)
      .def("write", &Packer::write)
      .def("has_views", &Packer::has_views)
      .def("size", &Packer::size)
      .def("pickle", &Packer::pickle)
      .def("plan_moves", &Packer::plan_moves)
      .def("plan_copies", &Packer::plan_copies)
      .def("fill", &Packer::fill)
      .def("seal",
           [](Packer& packer, const py::object& owner) {
             return packer.seal([&](Pool& pool) -> std::optional<Owner> {
               const py::object bytes =
                   py::isinstance<py::function>(owner) ? owner(pool.shared_from_this()) : owner;
               if (bytes.is_none()) return {};
               return from_bytes<Owner>(bytes.cast<std::string_view>());
             });
           })
      .def_readonly("dtypes", &Packer::dtypes)
      .def_readonly("fallback", &Packer::fallback)
      .def_readonly("uncopied_bytes", &Packer::uncopied_bytes)
      .def_readonly("copied_bytes", &Packer::copied_bytes)
      .def_readonly("pickled_bytes", &Packer::pickled_bytes);
}

}  // namespace shmpool
