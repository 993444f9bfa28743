// The hash table behind SharedDict, which lies in its file beside the records.
//
// A key is encoded so that equal keys give equal bytes in every process, and no encoding is the
// start of another. A record begins with its encoded key. A slot holds the record's offset plus
// one, under the top bits of the key's hash, or zero if it is empty.
// Locking: every call keeps the GIL.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "interpreter/python.h"

namespace shmpool {

// Until finish(), the slots refer to entries of its own: a key, its hash and its record's offset.
class KeyTableBuilder {
 public:
  // Returns the bytes that the record at `offset` must begin with, or nothing for a key that cannot
  // be encoded. An equal key that was added before now leads to this record.
  std::optional<py::bytes> add(py::handle key, uint64_t offset);
  [[nodiscard]] size_t size() const { return count_; }
  py::bytes finish();

 private:
  struct Head {
    uint64_t hash, offset;
  };

  static size_t head_of(uint64_t slot);
  [[nodiscard]] Head read_head(uint64_t slot) const;
  void grow();

  std::vector<uint64_t> slots_ = std::vector<uint64_t>(2);
  std::string entries_;
  size_t count_ = 0;
};

// find_key(slots, records, key) gives the offset of what follows the key in its record, 0 if the
// key is absent, or None if it cannot be encoded. It is written against the C API, since a step
// through pybind11 would cost as much as the rest of a lookup.
PyObject* find_key(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace shmpool
