// A packed message as it travels: its pickle, its table and its handles. packer.h gives the format.
// Locking: the GIL.
#include <algorithm>

#include "codec/packer.h"

namespace shmpool {

// Only bytes cannot change. Anything else is copied, in memory order as a pickler would.
py::object Packer::write(py::handle chunk) {
  if (PyBytes_CheckExact(chunk.ptr())) {
    chunks_.push_back(py::reinterpret_borrow<py::bytes>(chunk));
  } else {
    const Buffer buffer = buffer_of(chunk);
    chunks_.emplace_back(static_cast<const char*>(buffer->buf), buffer->len);
  }
  pickled_bytes += PyBytes_Size(chunks_.back().ptr());
  return py::none();
}

py::object Packer::whole_pickle(uint64_t limit) const {
  if (!views_.empty() || pickled_bytes >= limit) return py::none();
  if (chunks_.size() == 1) return chunks_[0];
  return py::bytes().attr("join")(chunks_);
}

bool Packer::has_only_values() const {
  return std::ranges::all_of(views_, [](const View& view) { return view.form == kValueForm; });
}

uint64_t Packer::envelope_size() const {
  uint64_t numbers = 1;
  for (const View& view : views_) numbers += 4 + (2 * view.part.axes.size());
  return (numbers * sizeof(int64_t)) + pickled_bytes;
}

void Packer::write_table(std::byte* into) const {
  const auto put = [&](auto number) {
    const auto value = static_cast<int64_t>(number);
    std::memcpy(std::exchange(into, into + sizeof value), &value, sizeof value);
  };
  put(envelope_size() - pickled_bytes);
  for (const View& view : views_) {
    put(view.source);
    put(view.source == kNoBytes ? 0 : view.part.offset);
    put(view.form);
    put(view.part.axes.size());
    for (const auto& axis : view.part.axes) {
      put(axis.size);
      put(axis.stride / static_cast<int64_t>(view.part.item_size));
    }
  }
}

// `into` is the start of the envelope.
void Packer::write_pickle(std::byte* into) const {
  const std::vector<std::string_view> chunks(chunks_.begin(), chunks_.end());
  into += envelope_size() - pickled_bytes;
  while_copying(pickled_bytes, [&] {
    for (const std::string_view chunk : chunks)
      std::memcpy(std::exchange(into, into + chunk.size()), chunk.data(), chunk.size());
  });
}

void Packer::keep_envelope_in(Hold block) {
  write_pickle(block->bytes().data());
  chunks_.clear();
  envelope_ = std::move(block);
}

py::tuple Packer::commit(const py::object& owner_in) {
  // Each run of blocks in one pool gets a handle, and an envelope's block is the last of all.
  std::vector<const Block*> blocks;
  blocks.reserve(sources_.size() + 1);
  for (const Source& source : sources_) {
    invariant(source.block != nullptr, "a message is filled before it is committed");
    blocks.push_back(source.block.get());
  }
  if (envelope_) blocks.push_back(envelope_.get());

  const py::bytes envelope(nullptr, envelope_ ? 0 : envelope_size());
  std::byte* into = envelope_ ? envelope_->bytes().data()
                              : reinterpret_cast<std::byte*>(PyBytes_AsString(envelope.ptr()));
  write_table(into);
  if (!envelope_) write_pickle(into);
  py::set pools;
  py::list handles;
  for (auto first = blocks.begin(); first != blocks.end();) {
    Pool& pool = *(*first)->pool();
    const auto last = std::find_if(
        first, blocks.end(), [&](const Block* block) { return block->pool().get() != &pool; });
    const auto owner = owner_in(pool.shared_from_this()).cast<std::optional<Owner>>();
    handles.append(to_bytes(AddressedHandle{.address = PoolAddress::of(pool),
                                            .handle = pool.send({first, last}, owner)}));
    pools.add(pool.shared_from_this());
    first = last;
  }
  return py::make_tuple(pools, handles, envelope);
}

}  // namespace shmpool
