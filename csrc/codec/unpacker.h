// Turns the blocks and the table of one message back into views. packer.h gives the format.
// Locking: the GIL.
#pragma once

#include "codec/packer.h"

namespace shmpool {

class Unpacker {
 public:
  // Takes over the blocks of a handle, or returns false if its pool is not attached.
  bool take(std::string_view bytes);
  // Returns the views, and the pickle that names them. It can be called again until let_go().
  // `as_value` makes a value of a block and a number of bytes.
  [[nodiscard]] py::tuple open(const py::bytes& envelope, const py::list& dtypes,
                               const py::list& fallback, const py::object& as_value) const;
  // From now on, only the views hold the blocks.
  void let_go();
  // The bytes of the blocks that the views still hold.
  [[nodiscard]] uint64_t held_bytes() const;

  size_t handles_taken = 0;

 private:
  [[nodiscard]] py::object storage_of(int64_t source, const py::list& fallback) const;
  py::object next_view(std::string_view& table, const py::list& dtypes, const py::list& fallback,
                       const py::object& as_value) const;

  std::vector<Hold> blocks_;
  std::vector<std::weak_ptr<const Block>> given_;
};

}  // namespace shmpool
