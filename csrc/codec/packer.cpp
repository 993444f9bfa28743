// Which kind each view of a message is, and the copies. envelope.cpp has the message's form.
// Locking: the GIL.
#include "codec/packer.h"

#include <algorithm>
#include <numeric>

namespace shmpool {
namespace {

// A longer envelope of a batch travels in a block, so that its record is always short.
constexpr uint64_t kLongestInlineEnvelope = 1 << 10;

// A span this short weighs less than a tensor object, so its gaps do not matter.
constexpr uint64_t kShortSpan = 256;

Strided run_of(Range range) {
  return {.offset = range.offset, .item_size = range.size, .axes = {}};
}

bool is_ordinary(py::handle tensor) {
  const Torch& torch = Torch::get();
  return is_true(torch.is_cpu.of(tensor)) && torch.layout.of(tensor).is(torch.strided) &&
         !is_true(torch.is_nested.of(tensor)) && !is_true(torch.requires_grad.of(tensor)) &&
         !is_true(torch.is_quantized.of(tensor)) && !is_true(torch.is_conj.call(tensor)) &&
         !is_true(torch.is_neg.call(tensor));
}

uint64_t distinct_bytes(const Strided& part) {
  uint64_t total = part.item_size;
  for (const auto& axis : part.axes) total *= axis.stride == 0 ? 1 : axis.size;
  return total;
}

// Nothing if the pool is full or out of reach, since the bytes can also travel in the pickle.
Hold allocate_if_possible(Pool& pool, uint64_t size) try {
  std::optional<Block> block = pool.allocate_ahead(size, 0, [](const auto& grow) {
    grow();
    housekeeping::start_if_grown();
  });
  return block ? hold_of(std::move(*block)) : nullptr;
} catch (const std::system_error&) {
  return nullptr;
}

// Torch fixes the size of a storage whose bytes are another owner's, or have a NumPy view. Any
// other storage changes only through torch, and stock's receiver would see such a change too.
bool can_change_unseen(py::handle storage) {
  return !is_true(Torch::get().resizable.call(storage)) && BlockObject::behind(storage) == nullptr;
}

}  // namespace

bool Packer::add_tensor(py::handle tensor) {
  tensor_type_ = Torch::get().tensor_type;
  if (!is_ordinary(tensor)) return false;
  const Torch& torch = Torch::get();
  const py::object dtype = torch.dtype.of(tensor);
  const py::object shape = torch.shape.of(tensor);
  const py::object strides = torch.stride.call(tensor);
  const int64_t item_size = as_int(torch.itemsize.of(dtype));
  View view{.part = {}, .form = 0};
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
  add(torch.untyped_storage.call(tensor), std::move(view));
  return true;
}

void Packer::add_storage(py::handle storage) {
  if (dtypes.empty())
    dtypes.append(Torch::get().uint8);  // loading it makes a receiver import torch
  add(py::reinterpret_borrow<py::object>(storage),
      {.part = run_of({.offset = 0, .size = Torch::get().size(storage)}), .form = kStorageForm});
}

void Packer::add(py::object storage, View view) {
  View& added = views_.emplace_back(std::move(view));
  if (rules_.for_batch ? added.part.nbytes() == 0 : Torch::get().size(storage) == 0) return;
  Origin*& origin = by_storage_[storage.ptr()];
  if (origin == nullptr) {
    origin = &origins_.emplace_back();
    origin->storage = std::move(storage);
  }
  origin->views.push_back(&added);
  if (!rules_.for_batch) {
    share_when_there_is_room(*origin);
  } else if (origin->views.size() == 1) {
    unsettled_.push_back(origin);
  }
}

void Packer::add_block(const BlockObject& object) {
  View* view = &views_.emplace_back(View{.part = {}, .form = kBlockForm});
  assign({&view, 1}).block = object.block;
}

// It does not ask for the format, which NumPy cannot give for dates.
Packer::Buffer Packer::buffer_of(py::handle value) {
  Buffer buffer(new Py_buffer{});
  if (PyObject_GetBuffer(value.ptr(), buffer.get(), PyBUF_STRIDES) != 0)
    throw py::error_already_set();
  return buffer;
}

Strided Packer::elements_of(const Py_buffer& buffer) {
  Strided elements{.offset = 0, .item_size = static_cast<uint64_t>(buffer.itemsize), .axes = {}};
  for (int axis = 0; axis < buffer.ndim; ++axis)
    elements.axes.push_back({.size = buffer.shape[axis], .stride = buffer.strides[axis]});
  return elements;
}

bool Packer::add_value(py::handle value) {
  Buffer buffer = buffer_of(value);
  const Strided bytes{.offset = 0, .item_size = 1, .axes = {{.size = buffer->len, .stride = 1}}};
  if (rules_.for_batch) {
    Origin& origin = origins_.emplace_back();
    origin.value = std::move(buffer);
    origin.views.push_back(&views_.emplace_back(View{.part = bytes, .form = kValueForm}));
    unsettled_.push_back(&origin);
    return true;
  }
  // Stock lets no other thread run while it pickles an array, so this keeps the GIL throughout.
  const py::tuple place = rules_.channel_of(destination);
  auto& pool = place[0].cast<Pool&>();
  const auto channel = place[1].cast<Owner>();
  Hold block = has_reader(pool, channel) ? allocate_if_possible(pool, buffer->len) : nullptr;
  if (!block) return false;
  elements_of(*buffer).gather(static_cast<const std::byte*>(buffer->buf), block->bytes().data());
  View* view = &views_.emplace_back(View{.part = bytes, .form = kValueForm});
  assign({&view, 1}).block = std::move(block);
  copied_bytes += buffer->len;
  return true;
}

// Gives the views a new source. `base` is the byte of their storage with which it begins.
Packer::Source& Packer::assign(std::span<View* const> views, uint64_t base) {
  for (View* view : views) {
    view->source = std::ssize(sources_);
    view->part.offset -= base;
  }
  return sources_.emplace_back();
}

void Packer::plan_copy(std::span<View* const> views, Origin& origin, Strided part, uint64_t base,
                       std::optional<Strided> placed) {
  Source& source = assign(views, base);
  source.part = std::move(part);
  source.placed = std::move(placed);
  source.origin = &origin;
  own_bytes_ += source.size();
}

uint64_t Packer::Source::size() const {
  if (placed) return placed->span().end();
  return part ? part->nbytes() : 0;
}

void Packer::Source::write(const std::byte* from, std::byte* into) const {
  if (part && placed) {
    part->copy_to(*placed, from, into);
  } else if (part) {
    part->gather(from, into);
  }
}

void Packer::share(Origin& origin) {
  const py::object& storage = origin.storage;
  Hold block = keep_shared(storage);
  if (!block && !is_true(Torch::get().is_shared(storage))) {
    if (!pool_for_moves_) pool_for_moves_ = rules_.pool_for_moves(destination);
    if (!pool_for_moves_.is_none()) {
      old_bytes_.push_back(move_into(pool_for_moves_.cast<Pool&>(), storage));
      block = keep_shared(storage);
    }
  }
  if (block) {
    shared_bytes += block->bytes().size();
    assign(origin.views).block = std::move(block);
  } else {
    for (View* view : origin.views) view->source = kFirstFallback - std::ssize(fallback);
    fallback.append(Torch::get().reduce_as_torch_does(storage));
  }
  origin.views.clear();
}

// The wait is here, because pickling the item again would run the program's code twice.
void Packer::share_when_there_is_room(Origin& origin) {
  while (true) {
    std::exception_ptr shortage;
    try {
      share(origin);
      return;
    } catch (const Shortage&) {
      shortage = std::current_exception();
    } catch (const py::error_already_set& error) {
      if (!error.matches(Torch::get().shortage_type)) throw;
      shortage = std::current_exception();
    }
    if (wait_for_room.is_none() || !is_true(wait_for_room())) std::rethrow_exception(shortage);
  }
}

// Last, because torch's own way frees a storage's old bytes at once, and a copy may still read
// them.
void Packer::share_the_rest() {
  for (; !to_share_.empty(); to_share_.pop_back()) share(*to_share_.back());
}

void Packer::settle(Pool& pool, uint64_t spare) {
  for (Origin* origin : std::exchange(unsettled_, {})) {
    if (!origin->value && !can_change_unseen(origin->storage)) continue;
    plan_origin(*origin, false);
  }
  if (!copy(pool, std::max(spare, 2 * own_bytes_), false)) {
    for (Source& source : std::span(sources_).subspan(spilled_)) {
      if (!source.part) continue;
      const uint64_t size = source.size();
      pool.headroom().require(size, 0);
      // NOLINTNEXTLINE(modernize-avoid-c-arrays)
      auto spill = std::make_unique_for_overwrite<std::byte[]>(size);
      source.write(start_of(source), spill.get());
      source.placed.reset();
      source.spill = std::move(spill);
      source.part = run_of({.offset = 0, .size = size});
    }
  }
  spilled_ = sources_.size();
  share_the_rest();
}

void Packer::plan() {
  for (Origin& origin : origins_) {
    if (!origin.views.empty()) plan_origin(origin, true);
  }
  spilled_ = 0;
}

void Packer::plan_origin(Origin& origin, bool may_lend) {
  if (const Py_buffer* value = origin.value.get()) {
    const bool is_dense = PyBuffer_IsContiguous(value, 'C') != 0;
    if (!may_lend || !is_dense || !plan_loan(origin, static_cast<const std::byte*>(value->buf)))
      plan_copy(origin.views, origin, elements_of(*value));
    origin.views.clear();
    return;
  }
  const Torch& torch = Torch::get();
  const std::byte* address = torch.address(origin.storage);
  const bool is_shared = BlockObject::behind(origin.storage) != nullptr
                             ? !collate_blocks::find(address)
                             : is_true(torch.is_shared(origin.storage)) &&
                                   !torch.kind_of_sharing(origin.storage).is_none();
  std::vector<std::pair<View*, Strided>> as_given;
  bool meets_a_copy = false;
  for (View* view : may_lend ? std::span<View*>() : origin.views) {
    as_given.emplace_back(view, view->part);
    meets_a_copy |=
        std::ranges::any_of(origin.settled, [span = view->part.span()](const auto& old) {
          return span.offset < old.second.span().end() && old.second.offset < span.end();
        });
  }
  if (!is_shared && !meets_a_copy &&
      ((may_lend && plan_loan(origin, address)) || plan_spans(origin))) {
    origin.settled.insert(origin.settled.end(), as_given.begin(), as_given.end());
    origin.views.clear();
    return;
  }
  // Views that were copied before user code ran must still alias these, so they are shared too.
  for (auto& [view, part] : std::exchange(origin.settled, {})) {
    view->part = std::move(part);
    origin.views.push_back(view);
  }
  to_share_.push_back(&origin);
}

// A loan is sent whole, so the views must see at least half of it. It serves one origin only, since
// two origins never alias on arrival, and a value needs a block that no fork can have shared.
bool Packer::plan_loan(Origin& origin, const std::byte* address) {
  std::optional<collate_blocks::Loan> loan = collate_blocks::find(address);
  if (!loan) return false;
  if (!loan->is_private && (origin.value || BlockObject::behind(origin.storage) == nullptr))
    return false;
  const uint64_t size = loan->block.bytes().size();
  uint64_t seen = 0;
  for (const View* view : origin.views) {
    if (view->part.span().end() > size) return false;
    seen += distinct_bytes(view->part);
  }
  if (2 * seen < size || !lent_.insert(address).second) return false;
  own_bytes_ += size;
  assign(origin.views).loan.emplace(std::move(*loan));
  return true;
}

// Views whose spans overlap are copied together, and so still alias. If that would copy mostly
// gaps, each is copied with shorter ones. Returns false if that would part elements that are one.
bool Packer::plan_spans(Origin& origin) {
  struct Run {
    std::span<View* const> views;
    Range span;
    uint64_t seen;
    [[nodiscard]] bool dense() const { return span.size <= std::max(2 * seen, kShortSpan); }
  };
  std::ranges::sort(origin.views, {}, [](const View* view) { return view->part.offset; });
  std::vector<Run> runs;
  for (View* const& view : origin.views) {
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
  for (const Run& run : runs) {
    if (run.dense()) {
      const uint64_t base = run.span.offset / Heap::kAlignment * Heap::kAlignment;
      plan_copy(run.views, origin, run_of({.offset = base, .size = run.span.end() - base}), base);
      continue;
    }
    for (View* view : run.views) {
      const Strided shrunk = view->part.with_shortest_gaps();
      plan_copy({&view, 1}, origin, view->part.in_memory_order(), 0, shrunk.in_memory_order());
      view->part = shrunk;
    }
  }
  return true;
}

const std::byte* Packer::start_of(const Source& source) {
  if (source.spill) return source.spill.get();
  if (source.loan) return source.loan->block.bytes().data();
  if (source.origin->value) return static_cast<const std::byte*>(source.origin->value->buf);
  const std::byte* address = Torch::get().address(source.origin->storage);
  const uint64_t size = address != nullptr ? Torch::get().size(source.origin->storage) : 0;
  if (const uint64_t end = source.part ? source.part->span().end() : 0; end > size) {
    throw std::runtime_error("shmpool could not send a tensor that reaches to byte " +
                             std::to_string(end) + " of a storage with " + std::to_string(size) +
                             " bytes. Was the storage resized or freed?");
  }
  return address;
}

// Makes all the copies that have not been spilled since plan(), or none.
bool Packer::copy(Pool& pool, std::optional<uint64_t> spare, bool with_envelope) {
  struct Copy {
    Source* source;
    const std::byte* from = nullptr;
  };
  std::vector<Copy> copies;
  std::vector<uint64_t> sizes;
  for (Source& source : std::span(sources_).subspan(spilled_)) {
    if (!source.part) continue;
    copies.push_back({.source = &source});
    sizes.push_back(source.size());
  }
  const uint64_t total = std::reduce(sizes.begin(), sizes.end());
  if (with_envelope) sizes.push_back(envelope_size());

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
  while_copying(total, [&] {
    for (auto block = blocks.begin(); const Copy& copy : copies)
      copy.source->write(copy.from, (block++)->bytes().data());
  });
  for (auto block = blocks.begin(); const Copy& copy : copies) {
    copy.source->block = hold_of(std::move(*block++));
    copy.source->part.reset();
    copy.source->spill.reset();
    copy.source->loan.reset();
  }
  if (with_envelope) keep_envelope_in(hold_of(std::move(blocks.back())));
  copied_bytes += total;
  return true;
}

bool Packer::fill(Pool& pool, std::optional<uint64_t> spare) {
  if (!copy(pool, spare, !envelope_ && envelope_size() > kLongestInlineEnvelope)) return false;
  share_the_rest();
  let_go();  // so that the loans can end
  return true;
}

void Packer::let_go() {
  origins_.clear();
  old_bytes_.clear();
}

bool Packer::redeem_loans() {
  bool goes_on = false;
  for (Source& source : sources_) {
    if (!source.loan) continue;
    const uint64_t size = source.loan->block.bytes().size();
    if (source.loan->redeem()) {
      source.block = hold_of(std::move(source.loan->block));
      uncopied_bytes += size;
    } else {
      source.part = run_of({.offset = 0, .size = size});
      goes_on = true;
    }
  }
  return goes_on;
}

bool Packer::place_envelope(Pool& pool) {
  if (Hold block = allocate_if_possible(pool, envelope_size())) keep_envelope_in(std::move(block));
  return envelope_ != nullptr;
}

}  // namespace shmpool
