// One account for each traced function. Accounts are never freed.
#pragma once

#include <deque>

#include "python/binding.h"

namespace opscope::python {

std::deque<Account>& all_accounts();
Account* account_of_code(PyObject* code);
// For a built-in function or method descriptor; null for any other callable.
Account* account_of_builtin(PyObject* callable);

}  // namespace opscope::python
