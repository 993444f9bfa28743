#include "codec/arrays.h"

#include <algorithm>
#include <numeric>

namespace shmpool {
namespace {

bool pickles_as_its_base(py::handle type, py::handle base) {
  return type.is(base) ||
         std::ranges::all_of(std::array{"__reduce_ex__", "__reduce__", "__setstate__"},
                             [&](const char* name) { return type.attr(name).is(base.attr(name)); });
}

bool is_only_bytes(py::handle dtype) {
  constexpr uint64_t kHasObjectsOrIsPickledAsList = 0x03;
  return (static_cast<uint64_t>(as_int(dtype.attr("flags"))) & kHasObjectsOrIsPickledAsList) == 0 &&
         std::string_view("biufcmMSUV").find(dtype.attr("kind").cast<std::string_view>()) !=
             std::string_view::npos;
}

// NumPy has no buffers of some dtypes, and its older releases offer none of transposed arrays.
// A small array of the same sort is asked, since the answer for a large one may cost a copy.
bool offers_its_buffer(py::handle ndarray, py::handle dtype, bool is_transposed) {
  const py::object sample = is_transposed
                                ? ndarray(py::make_tuple(2, 2, 2), dtype).attr("transpose")(1, 0, 2)
                                : ndarray(1, dtype);
  const py::tuple arguments = sample.attr("__reduce_ex__")(5)[py::int_(1)];
  return PyPickleBuffer_Check(arguments[0].ptr());
}

}  // namespace

std::optional<ArrayForm> ArrayForm::of(py::handle array) {
  const py::handle type = py::type::handle_of(array);
  const py::handle ndarray = as_object(array_base(Py_TYPE(array.ptr())));
  if (!pickles_as_its_base(type, ndarray)) return {};
  const auto exact = type.is(ndarray) ? py::reinterpret_borrow<py::object>(array)
                                      : ndarray.attr("view")(array, ndarray);
  py::object dtype = exact.attr("dtype");
  if (!is_only_bytes(dtype)) return {};
  const py::object flags = exact.attr("flags");
  const py::object shape = exact.attr("shape");
  const auto sizes = shape.cast<std::vector<int64_t>>();
  std::vector<size_t> axes(sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (is_true(flags.attr("fnc"))) std::ranges::reverse(axes);

  bool is_kept = false;
  if (as_int(Types::known->default_protocol) >= 5 && type.is(ndarray)) {
    const bool is_transposed = !is_true(flags.attr("forc"));
    const auto strides = exact.attr("strides").cast<std::vector<int64_t>>();
    std::vector<size_t> in_memory = axes;
    if (is_transposed)
      std::ranges::sort(in_memory, {}, [&](size_t at) { return std::pair(-strides[at], at); });
    is_kept = is_true(exact.attr("transpose")(in_memory).attr("flags").attr("c_contiguous")) &&
              offers_its_buffer(ndarray, dtype, is_transposed);
    if (is_kept) axes = in_memory;
  }
  if (!is_kept && !is_true(dtype.attr("isnative")) && dtype.attr("names").is_none())
    dtype = dtype.attr("newbyteorder")("=");

  const py::tuple strides(axes.size());
  int64_t step = as_int(dtype.attr("itemsize"));
  for (size_t left = axes.size(); left > 0; --left) {
    const size_t axis = axes[left - 1];
    strides[axis] = std::exchange(step, step * sizes[axis]);
  }
  return ArrayForm{.ordered = std::ranges::is_sorted(axes) ? exact : exact.attr("transpose")(axes),
                   .shape = shape,
                   .dtype = dtype,
                   .strides = strides,
                   .is_kept = is_kept};
}

}  // namespace shmpool
