// The layers' ops each follow a matrix product, and add its bias as they read it.
#pragma once

#include "core/views.h"

namespace fd {

struct BiasedRow {
  AnyVector values, bias;  // either may be absent

  FD_SHARED BiasedRow slice(int64_t begin, int64_t count) const {
    return {values.slice(begin, count), bias.data ? bias.slice(begin, count) : AnyVector{}};
  }
};

struct Biased {
  AnyMatrix values;
  AnyVector bias;  // of the same dtype

  FD_SHARED BiasedRow operator[](int64_t row) const { return {values[row], bias}; }
};

}  // namespace fd
