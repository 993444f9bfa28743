#include "interpreter/keys.h"

#include <algorithm>

namespace shmpool {
namespace {

constexpr uint64_t kOffsetBits = (uint64_t{1} << 48U) - 1;

void append_size(std::string& out, char kind, size_t size) {
  out += kind;
  for (; size >= 0x80; size >>= 7U) out += static_cast<char>(size | 0x80U);
  out += static_cast<char>(size);
}

// The integer that a dict would take `key` for, if it is one of NumPy's or the like.
py::object equal_integer(py::handle key) {
  if (PyIndex_Check(key.ptr()) == 0) return {};
  const auto hash = py::hash(key);
  const auto number = py::reinterpret_steal<py::object>(PyNumber_Index(key.ptr()));
  if (!number) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw py::error_already_set();
    PyErr_Clear();
    return {};
  }
  return py::hash(number) == hash && key.equal(number) ? number : py::object();
}

// False unless the key is made of integers and of exact strings, bytes and tuples.
bool encode_key(py::handle key, std::string& out, int depth = 0) {
  constexpr int kDeepest = 200;
  PyObject* const object = key.ptr();
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) {
      out.append(1, 'i').append(reinterpret_cast<const char*>(&value), sizeof value);
      return true;
    }
    return encode_key(checked(PyNumber_ToBase(object, 16)), out += 'I');
  }
  if (PyUnicode_CheckExact(object)) {
    // Python keeps each string in the narrowest kind that fits, and asking for UTF-8 would write.
    const auto length = static_cast<size_t>(PyUnicode_GetLength(object));
    const size_t width = PyUnicode_KIND(object);
    append_size(out, static_cast<char>('0' + width), length);
    out.append(static_cast<const char*>(PyUnicode_DATA(object)), length * width);
    return true;
  }
  if (PyBytes_CheckExact(object)) {
    const auto bytes = key.cast<std::string_view>();
    append_size(out, 'b', bytes.size());
    out += bytes;
    return true;
  }
  if (PyTuple_CheckExact(object)) {
    const auto parts = py::reinterpret_borrow<py::tuple>(key);
    append_size(out, 't', parts.size());
    for (const py::handle part : parts) {
      if (depth == kDeepest || !encode_key(part, out, depth + 1)) return false;
    }
    return true;
  }
  const py::object number = equal_integer(key);
  return number && encode_key(number, out);
}

// Unlike Python's, it is the same in every process.
constexpr std::hash<std::string_view> hash_of_key;

// The number of the slot that has the key in `records`, or of the empty slot where it belongs.
// There is a power of two of slots, which need not be aligned.
struct Probed {
  size_t number;
  uint64_t slot;
};
Probed probe(std::string_view slots, std::string_view records, std::string_view encoded,
             uint64_t hash) {
  const size_t mask = (slots.size() / sizeof(uint64_t)) - 1;
  for (size_t number = hash & mask;; number = (number + 1) & mask) {
    const auto slot = from_bytes<uint64_t>(slots.substr(number * sizeof(uint64_t)));
    const bool may_match = (slot & ~kOffsetBits) == (hash & ~kOffsetBits);
    if (slot == 0 || (may_match && records.substr((slot & kOffsetBits) - 1).starts_with(encoded))) {
      return {.number = number, .slot = slot};
    }
  }
}

std::string_view viewed_bytes(PyObject* view) {
  const Py_buffer* const buffer = PyMemoryView_GET_BUFFER(view);
  return {static_cast<const char*>(buffer->buf), static_cast<size_t>(buffer->len)};
}

std::string_view bytes_of(const std::vector<uint64_t>& slots) {
  return {reinterpret_cast<const char*>(slots.data()), slots.size() * sizeof(uint64_t)};
}

}  // namespace

std::optional<py::bytes> KeyTableBuilder::add(py::handle key, uint64_t offset) {
  std::string encoded;
  if (!encode_key(key, encoded)) return {};
  if (4 * (count_ + 1) > 3 * slots_.size()) grow();
  const uint64_t hash = hash_of_key(encoded);
  const Probed found = probe(bytes_of(slots_), entries_, encoded, hash);
  if (found.slot == 0) {
    entries_.append(sizeof(Head), '\0');
    slots_[found.number] = (hash & ~kOffsetBits) | (entries_.size() + 1);
    entries_ += encoded;
    ++count_;
  }
  const Head head{.hash = hash, .offset = offset};
  std::memcpy(&entries_[head_of(slots_[found.number])], &head, sizeof head);
  return encoded;
}

py::bytes KeyTableBuilder::finish() {
  for (uint64_t& slot : slots_) {
    if (slot != 0) slot = (slot & ~kOffsetBits) | (read_head(slot).offset + 1);
  }
  const std::vector<uint64_t> slots = std::move(slots_);
  *this = {};
  return bytes_of(slots);
}

size_t KeyTableBuilder::head_of(uint64_t slot) { return (slot & kOffsetBits) - 1 - sizeof(Head); }

KeyTableBuilder::Head KeyTableBuilder::read_head(uint64_t slot) const {
  return from_bytes<Head>(std::string_view(entries_).substr(head_of(slot)));
}

void KeyTableBuilder::grow() {
  std::vector<uint64_t> larger(2 * slots_.size());
  const size_t mask = larger.size() - 1;
  for (const uint64_t slot : slots_) {
    if (slot == 0) continue;
    size_t number = read_head(slot).hash & mask;
    while (larger[number] != 0) number = (number + 1) & mask;
    larger[number] = slot;
  }
  slots_ = std::move(larger);
}

PyObject* find_key(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 3 || !PyMemoryView_Check(arguments[0]) || !PyMemoryView_Check(arguments[1])) {
    PyErr_SetString(PyExc_TypeError, "find_key takes two memoryviews and a key");
    return nullptr;
  }
  std::string encoded;
  if (!encode_key(arguments[2], encoded)) Py_RETURN_NONE;
  const Probed found =
      probe(viewed_bytes(arguments[0]), viewed_bytes(arguments[1]), encoded, hash_of_key(encoded));
  return PyLong_FromSize_t(found.slot == 0 ? 0 : (found.slot & kOffsetBits) - 1 + encoded.size());
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

}  // namespace shmpool
