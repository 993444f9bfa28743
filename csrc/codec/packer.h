// Turns the buffers of one message into blocks and a table.
//
// The pickle names each tensor, storage or large value as an out-of-band buffer of protocol 5,
// which is called a view here, and the table says where that view went. A view's bytes are of one
// of three kinds:
//
//   copied  Private memory. It is read before any user code runs that could change or free it.
//   lent    A block that the collate was given. It is sent as it is if its loan has ended by the
//           time that the batch is dropped, and is otherwise copied then.
//   shared  A storage that both sides will see. It moves into a pool if it is private, and its old
//           bytes last as long as the packer does, since another view may still see them.
//
// For each view the table has its source, its offset in bytes, its form and its number of axes, and
// then a size and a stride for each axis. The envelope of a message is the table's length, the
// table and the pickle. Locking: the GIL.
#pragma once

#include <list>
#include <set>
#include <unordered_map>
#include <vector>

#include "codec/types.h"
#include "interpreter/storages.h"
#include "views/strided.h"
#include "worker_memory/collate_blocks.h"

namespace shmpool {

// A source is the position of a block in the message, or one of these.
inline constexpr int64_t kNoBytes = -1;
inline constexpr int64_t kFirstFallback = -2;  // and downwards: a storage that torch itself shares
// A form is the position of a dtype, or one of these.
inline constexpr int64_t kStorageForm = -1;
inline constexpr int64_t kBlockForm = -2;
inline constexpr int64_t kValueForm = -3;  // its one axis is its bytes

// What all the messages of one sort have in common. It outlasts their packers. Each function takes
// the message's destination first.
struct Rules {
  uint64_t least_value;       // the bytes from which a value is worth a block
  py::object pool_for_moves;  // returns None to leave private storages to torch
  py::object channel_of;      // for a pipe: the pool and the owner for its values
  // For a batch: what calls Packer::settle(), and what reduces an object that is not plain.
  py::object settle, reduce_by_program;
  // Then private tensors are copied, and copies wait for settle() or fill().
  bool for_batch = !settle.is_none();
};

class Packer : public std::enable_shared_from_this<Packer> {
 public:
  // The `destination` is the Python object that the rules' functions are about.
  Packer(py::handle destination, const Rules& rules)
      : destination(py::reinterpret_borrow<py::object>(destination)), rules_(rules) {}
  Packer(const Packer&) = delete;

  // A pickler's hooks, which pickler.cpp calls. Large bytes objects reach write() uncopied.
  py::object reduce(py::handle object);
  py::object is_in_band(py::handle buffer);
  py::object write(py::handle chunk);

  // Each of these adds the next view. add_tensor() returns false if bytes, dtype, shape and strides
  // do not describe the tensor. After its first call, reduce() adds such tensors without asking
  // their plug-in.
  bool add_tensor(py::handle tensor);
  void add_storage(py::handle storage);
  void add_block(const BlockObject& object);

  // Has the destination call settle(), if there is anything for it to do.
  void before_user_code();
  // Copies whatever user code could change unseen by torch: into the pool if `spare` bytes stay
  // free, and otherwise into private memory.
  void settle(Pool& pool, uint64_t spare);
  // After the last view: decides how the rest of a batch is sent.
  void plan();
  // After the last view of any other message. fill() does this for a batch.
  void let_go();
  // Makes the copies that are planned. With a `spare` it returns false if it cannot leave that much
  // free, and without one it throws Shortage. After either it can be called again.
  bool fill(Pool& pool, std::optional<uint64_t> spare);
  // After the batch is dropped: returns whether a loan goes on, so that fill() must copy it.
  bool redeem_loans();
  // Puts the envelope in a block, or returns false if the pool has no room for it.
  bool place_envelope(Pool& pool);
  // Returns the pools that the message has blocks in, its handles, and the envelope unless it is in
  // a block.
  py::tuple commit(const py::object& owner_in);

  // The pickle, if it names no view and is shorter than `limit`; otherwise None.
  [[nodiscard]] py::object whole_pickle(uint64_t limit) const;
  [[nodiscard]] bool has_only_values() const;
  // The bytes of the message, less those that are shared.
  [[nodiscard]] uint64_t size() const { return own_bytes_ + envelope_size(); }

  py::object destination;
  py::list dtypes, fallback;
  uint64_t uncopied_bytes = 0, copied_bytes = 0, shared_bytes = 0, pickled_bytes = 0;
  bool met_user_code = false;
  // While the item is pickled: returns whether a storage that did not fit is to be tried again.
  py::handle wait_for_room = Py_None;

 private:
  struct View {
    Strided part;
    int64_t form;
    int64_t source = kNoBytes;
  };
  struct Release {
    void operator()(Py_buffer* buffer) const {
      PyBuffer_Release(buffer);
      delete buffer;
    }
  };
  using Buffer = std::unique_ptr<Py_buffer, Release>;
  // A storage or a value, and those of its views that have no source yet.
  struct Origin {
    py::object storage;
    Buffer value;
    std::vector<View*> views;
    std::vector<std::pair<View*, Strided>> settled;  // those that were copied early, as they were
  };
  struct Source {
    Hold block;
    // What is yet to be copied, from the spill, the loan or the origin, whichever there is first.
    std::optional<Strided> part;
    std::optional<Strided> placed;       // where its elements go, if they keep gaps between them
    std::unique_ptr<std::byte[]> spill;  // NOLINT(modernize-avoid-c-arrays): left uninitialised
    std::optional<collate_blocks::Loan> loan;
    Origin* origin = nullptr;

    [[nodiscard]] uint64_t size() const;
    void write(const std::byte* from, std::byte* into) const;
  };

  static Buffer buffer_of(py::handle value);
  static Strided elements_of(const Py_buffer& buffer);
  static const std::byte* start_of(const Source& source);
  py::object self() { return py::cast(shared_from_this()); }
  py::object reduce_value(py::handle object);
  py::object reduce_array(py::handle array);
  py::object reduce_to_buffer(py::handle owner);
  // A value is any buffer, and arrives as its elements in C order. Returns false if it must travel
  // in the pickle, because the pool has no room or the channel no reader.
  bool add_value(py::handle value);
  void add(py::object storage, View view);
  Source& assign(std::span<View* const> views, uint64_t base = 0);
  void plan_copy(std::span<View* const> views, Origin& origin, Strided part, uint64_t base = 0,
                 std::optional<Strided> placed = {});
  void plan_origin(Origin& origin, bool may_lend);
  bool plan_loan(Origin& origin, const std::byte* address);
  bool plan_spans(Origin& origin);
  void share(Origin& origin);
  void share_when_there_is_room(Origin& origin);
  void share_the_rest();
  bool copy(Pool& pool, std::optional<uint64_t> spare, bool with_envelope);
  [[nodiscard]] uint64_t envelope_size() const;
  void keep_envelope_in(Hold block);
  void write_table(std::byte* into) const;
  void write_pickle(std::byte* into) const;

  const Rules& rules_;
  py::handle tensor_type_;
  // The latest class that the codec has nothing to do for. A long list often has only one.
  PyTypeObject* left_to_itself_ = nullptr;
  py::object offered_;    // the one buffer whose owner is known not to mind arriving as a view
  size_t views_met_ = 0;  // by the pickler
  uint64_t own_bytes_ = 0;
  std::list<View> views_;
  std::list<Origin> origins_;
  std::unordered_map<PyObject*, Origin*> by_storage_;
  std::vector<Origin*> unsettled_, to_share_;
  std::vector<Source> sources_;
  size_t spilled_ = 0;  // settle() has dealt with the sources before this one
  std::set<const std::byte*> lent_;
  std::vector<py::bytes> chunks_;
  std::vector<py::object> old_bytes_;
  py::object pool_for_moves_;
  Hold envelope_;
};

// Returns the pickle if it names no view and is shorter than `limit`, and otherwise the packer.
py::object encode(py::handle item, py::handle destination, const Rules& rules, uint64_t limit,
                  py::handle wait_for_room);

}  // namespace shmpool
