// The form in which stock's pickle delivers a NumPy array.
//
// The codec pickles with protocol 5, but an array must arrive as this Python's default protocol
// would deliver it. Protocol 4 makes an array writable, gives it the machine's byte order, and puts
// it in Fortran or else in C order. Protocol 5 keeps an exact array as it is, if that has no gaps.
// Locking: the GIL.
#pragma once

#include "codec/types.h"

namespace shmpool {

struct ArrayForm {
  // Nothing if the array is more than its bytes, or is of a class that pickles in its own way.
  static std::optional<ArrayForm> of(py::handle array);

  py::object ordered;       // as an exact ndarray, with its axes in the order of its new memory
  py::object shape, dtype;  // as it arrives
  py::tuple strides;
  bool is_kept;  // then it keeps its writable flag, and NumPy's own reducer offers its buffer
};

}  // namespace shmpool
