// The layout of the tensor inside a "dltensor" capsule, as the DLPack standard fixes it.
#pragma once

#include <cstdint>

namespace fd::dlpack {

inline constexpr const char* kCapsuleName = "dltensor";

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaPinned = 3, kCudaManaged = 13 };

struct ElementType {
  enum Code : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 } code;
  uint8_t bits;
  uint16_t lanes = 1;

  bool operator==(const ElementType&) const = default;
};

// In the order of fd::DType.
inline constexpr ElementType kElementTypes[] = {
    {ElementType::kBool, 8},   {ElementType::kInt, 32},    {ElementType::kInt, 64},
    {ElementType::kFloat, 16}, {ElementType::kBFloat, 16}, {ElementType::kFloat, 32},
    {ElementType::kFloat, 64}};

struct Tensor {
  char* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t rank;
  ElementType element;
  const int64_t* sizes;
  const int64_t* strides;  // null if contiguous
  uint64_t byte_offset;
};

// Since DLPack 1.2, an array type may offer these C functions, which make no capsule for a tensor.
inline constexpr const char* kExchangeAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kExchangeName = "dlpack_exchange_api";

struct Exchange {
  uint32_t major_version, minor_version;
  void *older, *allocate, *export_managed, *import_managed;
  int (*describe)(void* array, Tensor* out);  // may be null; sets a Python error unless it gives 0
};

}  // namespace fd::dlpack
