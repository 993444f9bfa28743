// Each of these adds one part of the extension module.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

using PoolClass = py::class_<Pool, std::shared_ptr<Pool>>;

void bind_limits(py::module_& module);
void bind_monitor(py::module_& module, PoolClass& pool);
void bind_worker_memory(py::module_& module);
void bind_pool(py::module_& module);
void bind_storages(py::module_& module);
void bind_codec(py::module_& module);

}  // namespace shmpool
