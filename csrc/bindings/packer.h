// Turns the tensors and arrays of one message into blocks and a table.
//
// Which views overlap is known only once the whole message has been pickled. So the pickle names
// each view by number, and the table says where that view went. For each view the table has its
// source, its offset in bytes, its form and its number of axes, and then a size and a stride for
// each axis. The envelope of a message is the table's length, the table and the pickle.
// Locking: the GIL.
#pragma once

#include <vector>

#include "bindings/storages.h"
#include "views/strided.h"

namespace shmpool {

// A source is the position of a block in the message, or one of these.
inline constexpr int64_t kNoBytes = -1;
inline constexpr int64_t kFirstFallback = -2;  // and downwards: a storage that torch itself shares
// A form is the position of a dtype, or one of these.
inline constexpr int64_t kStorageForm = -1;
inline constexpr int64_t kBlockForm = -2;

class Packer {
 public:
  // `view` is the function that the pickle calls with a view's number, and `reduce_other` reduces
  // the tensors and arrays that the table alone cannot describe.
  Packer(py::object view, py::object reduce_other, bool takes_tensors)
      : view_(std::move(view)),
        reduce_other_(std::move(reduce_other)),
        takes_tensors_(takes_tensors) {}

  // A pickler's reducer_override.
  py::object reduce(py::handle object);
  // Adds an array, to arrive as a block in C order, and returns its number.
  size_t add_array(py::handle array);
  // The pickler's file. Large bytes objects arrive here uncopied.
  void write(py::handle chunk);
  [[nodiscard]] bool has_views() const { return !views_.empty(); }
  [[nodiscard]] py::bytes pickle() const;
  // The bytes of a batch that is planned, less those that were shared before.
  [[nodiscard]] uint64_t size() const { return own_bytes_ + envelope_size(); }

  // Each of these decides how the views are sent, and lets go of the tensors. A private storage
  // moves into the pool that `find_pool` returns, or takes torch's own way if that is None.
  void plan_moves(const py::object& find_pool);
  // For a batch, whose private storages are copied unless `is_torchs` or their views forbid it.
  void plan_copies(const py::object& find_pool, const py::object& is_torchs);
  // Makes a batch's copies. With a `spare` it returns false if it cannot leave that much free, and
  // without one it throws Shortage. After either it can be called again.
  bool fill(Pool& pool, std::optional<uint64_t> spare);
  // Returns a handle for each pool, and the envelope unless fill() put it in a block.
  py::tuple seal(const std::function<std::optional<Owner>(Pool&)>& owner_in);

  py::list dtypes, fallback;
  uint64_t uncopied_bytes = 0, copied_bytes = 0, pickled_bytes = 0;

 private:
  struct View {
    py::object keeper;  // the storage or the array; null for a block
    Strided part;
    int64_t form;
    int64_t source = kNoBytes;
  };
  // How the worker got a block for this batch: as shared memory, or lent as private memory. It
  // needs no copy if the worker has let go of it by the time it is sent.
  enum class Made : uint8_t { kShared, kPrivate };
  struct Source {
    // Ready to be sent if there is no `part`.
    std::optional<Block> block = std::nullopt;
    // What to copy, from the keeper or from the block.
    std::optional<Strided> part = std::nullopt;
    py::object keeper = py::object();
    Made made = Made::kShared;
  };
  using Group = std::vector<View*>;

  py::object add(View view);
  View tensor_view(py::handle tensor);
  std::vector<Group> groups();
  void assign(std::span<View* const> views, Source source, uint64_t base = 0);
  void share(const Group& group, py::object& pool, const py::object& find_pool);
  bool plan_in_place(const Group& group, const std::optional<Block>& block, Made made);
  void plan_array(const Group& group);
  bool plan_spans(Group& group);
  static const std::byte* start_of(const Source& source);
  [[nodiscard]] uint64_t envelope_size() const;
  void write_envelope(std::byte* into, std::span<const int64_t> positions) const;

  py::object view_, reduce_other_;
  bool takes_tensors_;
  uint64_t own_bytes_ = 0;
  std::vector<View> views_;
  std::vector<Source> sources_;
  std::vector<py::bytes> chunks_;
  std::optional<Block> envelope_;
};

}  // namespace shmpool
