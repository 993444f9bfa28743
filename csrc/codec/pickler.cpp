// Pickling an item into a packer. Most messages are short and have no view, and those must cost no
// more than on stock. So picklers are reused, and their hooks are bare C functions.
// Locking: the GIL.
#include "codec/arrays.h"
#include "codec/packer.h"

namespace shmpool {
namespace {

bool is_arrows_buffer(PyTypeObject* type) {
  return PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) != 0 &&
         native_base(type, "pyarrow.lib.Buffer") != nullptr;
}

bool is_watched(py::handle object) {
  return as_int(checked(
             PyObject_CallOneArg(Types::known->count_weak_references.ptr(), object.ptr()))) > 0;
}

class Pickler {
 public:
  Pickler() {
    const py::capsule self(this);
    const py::object pickler = Types::known->make_pickler(
        bare_method<hook<&Packer::write>>(self), bare_method<hook<&Packer::reduce>>(self),
        bare_method<hook<&Packer::is_in_band>>(self));
    dump_ = pickler.attr("dump");
    clear_memo_ = pickler.attr("clear_memo");
    size_ = pickler.attr("__sizeof__");
  }

  // A memo never shrinks, and clearing it takes as long as it is large.
  [[nodiscard]] bool is_worth_reusing() const {
    return as_int(checked(PyObject_CallNoArgs(size_.ptr()))) <= 16 << 10;
  }

  // After an exception, this pickler must not be used again.
  void dump(py::handle item, Packer& packer) {
    packer_ = &packer;
    const auto done =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(dump_.ptr(), item.ptr()));
    if (failure_) {
      PyErr_Clear();
      std::rethrow_exception(failure_);
    }
    if (!done) throw py::error_already_set();
    if (packer.met_user_code) packer.before_user_code();  // the memo keeps what reducers have made
    checked(PyObject_CallNoArgs(clear_memo_.ptr()));
  }

 private:
  template <auto kMethod>
  static PyObject* hook(PyObject* capsule, PyObject* argument) {
    auto& self = *static_cast<Pickler*>(PyCapsule_GetPointer(capsule, nullptr));
    try {
      return (self.packer_->*kMethod)(argument).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception&) {
      self.failure_ = std::current_exception();
      PyErr_SetNone(PyExc_RuntimeError);
    }
    return nullptr;
  }

  py::object dump_, clear_memo_, size_;
  Packer* packer_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace

py::object encode(py::handle item, py::handle destination, const Rules& rules, uint64_t limit,
                  py::handle wait_for_room) {
  static Pickler* idle = nullptr;
  std::unique_ptr<Pickler> pickler(std::exchange(idle, nullptr));
  if (!pickler) pickler = std::make_unique<Pickler>();
  const auto packer = std::make_shared<Packer>(destination, rules);
  packer->wait_for_room = wait_for_room;
  pickler->dump(item, *packer);
  if (idle == nullptr && pickler->is_worth_reusing()) idle = pickler.release();
  if (py::object whole = packer->whole_pickle(limit); !whole.is_none()) return whole;
  return py::cast(packer);
}

// Each of the program's hooks is called as stock's pickler would call it.
py::object Packer::reduce(py::handle object) {
  static const Name reduce_ex("__reduce_ex__");
  auto declined = py::reinterpret_borrow<py::object>(Py_NotImplemented);
  if (PyType_CheckExact(object.ptr()) || PyFunction_Check(object.ptr())) return declined;
  Types& types = *Types::known;
  PyTypeObject* type = Py_TYPE(object.ptr());
  const bool is_class = PyType_Check(object.ptr());
  // A weak reference may have a callback, which is a finalizer.
  if (rules_.for_batch && !met_user_code && !is_class && is_watched(object)) before_user_code();
  if (type == left_to_itself_) return reduce_ex.call(object, types.default_protocol);
  const auto as_view = [&] { return py::make_tuple(types.same, py::make_tuple(types.token)); };
  if (as_object(type).is(tensor_type_) && add_tensor(object)) return as_view();
  if (as_object(type).is(types.block_type)) {
    add_block(object.cast<const BlockObject&>());
    return as_view();
  }

  const bool has_hooks = rules_.for_batch && types.has_programs_hooks(type);
  if (has_hooks) before_user_code();
  if (const py::object plug_in = types.plug_in_of(type)) {
    if (py::object reduced = plug_in(self(), object); !reduced.is(declined)) return reduced;
  }
  const py::object reducer = types.reducer_of(type);
  if (!reducer) {
    if (is_class) return declined;
    if (py::object reduced = reduce_value(object)) return reduced;
  }
  if (rules_.for_batch && (has_hooks || reducer))
    return rules_.reduce_by_program(destination, self(), object);
  if (reducer) return reducer(object);
  if (!types.plug_in_of(type) && array_base(type) == nullptr && !is_arrows_buffer(type))
    left_to_itself_ = type;
  return reduce_ex.call(object, types.default_protocol);
}

// Null leaves the object to reduce itself, here and in reduce_array().
py::object Packer::reduce_value(py::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (array_base(type) != nullptr) return reduce_array(object);
  return is_arrows_buffer(type) ? reduce_to_buffer(object) : py::object();
}

py::object Packer::reduce_array(py::handle array) {
  static const Name nbytes("nbytes");
  const py::handle type = py::type::handle_of(array);
  const py::handle ndarray = as_object(array_base(Py_TYPE(array.ptr())));
  const py::object size = type.is(ndarray) ? nbytes.of(array)  // a subclass may have its own
                                           : nbytes.of(ndarray).attr("__get__")(array);
  if (std::cmp_less(as_int(size), rules_.least_value)) return {};
  const std::optional<ArrayForm> form = ArrayForm::of(array);
  if (!form) return {};
  if (form->is_kept) return reduce_to_buffer(array);
  if (!form->dtype.is(form->ordered.attr("dtype")) || !add_value(form->ordered)) return {};
  return py::make_tuple(
      ndarray.attr("__new__"),
      py::make_tuple(type, form->shape, form->dtype, Types::known->token, 0, form->strides));
}

py::object Packer::reduce_to_buffer(py::handle owner) {
  py::object reduced = owner.attr("__reduce_ex__")(5);
  offered_ = reduced[py::int_(1)][py::int_(0)];
  if (!PyPickleBuffer_Check(offered_.ptr())) offered_ = {};
  return reduced;
}

void Packer::before_user_code() {
  met_user_code = true;
  if (!unsettled_.empty()) rules_.settle(destination, self());
}

// A buffer of the program's own stays in the pickle, since its owner may count on getting bytes.
py::object Packer::is_in_band(py::handle buffer) {
  if (buffer.is(offered_)) {
    const py::object bytes = std::exchange(offered_, {}).attr("raw")();
    if (py::len(bytes) < rules_.least_value || !add_value(bytes)) return py::bool_(true);
  } else if (!buffer.is(Types::known->token)) {
    return py::bool_(true);
  }
  if (++views_met_ != views_.size())
    throw std::runtime_error("shmpool cannot send an array whose dtype holds a tensor or an array");
  return py::bool_(false);
}

}  // namespace shmpool
