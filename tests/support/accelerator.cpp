// Two devices named "fakedevice", whose memory is the host's and whose kernels are the CPU's.
// To torch they are accelerators: tensors must be moved to them, and autograd gives them threads.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

namespace {
using at::Tensor;
using c10::Device;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
thread_local c10::DeviceIndex current = 0;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  Device getDevice() const override { return {kType, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Stream getStream(Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} memory;
REGISTER_ALLOCATOR(kType, &memory);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

template <typename T>
using Maybe = std::optional<T>;

Tensor empty(c10::IntArrayRef size, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout>,
             Maybe<Device> device, Maybe<bool>, Maybe<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Maybe<c10::ScalarType> dtype,
                     Maybe<c10::Layout>, Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size, Maybe<c10::MemoryFormat>) {
  if (self.sizes() != size) {
    auto* inner = self.unsafeGetTensorImpl();
    inner->set_storage_keep_dtype(empty(size, self.scalar_type(), {}, self.device(), {}, {}).storage());
    inner->set_storage_offset(0);
    inner->set_sizes_contiguous(size);
  }
  return self;
}

Tensor on_host(const Tensor& x) {
  auto options = x.options().device(at::kCPU);
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), options);
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

Tensor& set(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
            c10::IntArrayRef stride) {
  auto* inner = self.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  stride.empty() ? inner->set_sizes_contiguous(size) : inner->set_sizes_and_strides(size, stride);
  return self;
}

// As on a GPU, operands other than scalars and indices must be on one device.
void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Maybe<Device> device;
  for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().dim()) {
      Device own = value.toTensor().device();
      TORCH_CHECK(device.value_or(own) == own, "Expected all tensors to be on the same device");
      device = own;
    }
  }
  at::native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY(fakedevice, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("current", []() -> int64_t { return current; });
  library.def("select", [](int64_t index) { Guard().setDevice(Device(kType, index)); });
}
