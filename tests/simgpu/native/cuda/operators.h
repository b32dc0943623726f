// Gives every operator a CUDA kernel: its CPU kernel, run on host views in stream order.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "generator.h"
#include "tensors.h"

namespace sim {

using torch::jit::Stack;

// `value`, with `change` applied to each tensor in it.
inline c10::IValue map_tensors(const c10::IValue& value,
                               const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// One call of an operator with CUDA tensors.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack given) : op_(op), schema_(op.schema()), given_(std::move(given)) {
    find_device();
    for (size_t i = 0; i < given_.size(); i++) {
      bool is_out = schema_.arguments()[i].is_out() && given_[i].isTensor();
      if (is_out && given_[i].toTensor().numel() == 0) unsized_outs_.insert(i);
      arguments_.push_back(for_cpu(i));
    }
  }

  Stack launch() {
    auto& stream = current_stream(device_);
    if (reads_back()) synchronize(stream);
    bool has_run = makes_outputs() && (reads_back() || stream.is_idle());
    // What the CPU kernel returns. Unless it has run, only the shapes are right.
    Stack shapes;
    if (makes_outputs()) shapes = has_run ? run_now(arguments_) : run_for_shapes(stream);

    Stack results;
    // The indices of the results that the CPU kernel allocates, and the device memory that they go to.
    std::vector<std::pair<size_t, std::vector<at::Tensor>>> outputs;
    for (size_t i = 0; i < schema_.returns().size(); i++) {
      auto argument = returned_argument(i);
      if (argument && !unsized_outs_.contains(*argument)) {
        results.push_back(given_[*argument]);
        continue;
      }
      results.push_back(map_tensors(shapes[i], [&](const at::Tensor& shape) {
        if (argument) return sim::resize(given_[*argument].toTensor(), shape.sizes(), {});
        return empty_strided(shape.sizes(), shape.strides(), shape.scalar_type(), {}, cuda_device(device_),
                             {});
      }));
      outputs.emplace_back(
          i, tensors_in(map_tensors(results[i], [](const auto& each) { return host_view(each); })));
    }

    launch_kernel(
        stream, [op = op_, arguments = arguments_, computed = has_run ? shapes : Stack(), has_run, outputs] {
          Stack stack = has_run ? computed : arguments;
          if (!has_run) op.callBoxed(&stack);
          for (const auto& [index, views] : outputs)
            for (size_t i = 0; const auto& result : tensors_in(stack[index])) views[i++].copy_(result);
        });
    return results;
  }

 private:
  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Stack given_, arguments_;
  // The `out` arguments that the kernel has to give their size.
  std::set<size_t> unsized_outs_;
  int device_ = -1;

  // Only scalars and indices may be on the CPU.
  void find_device() {
    std::optional<c10::Device> other;
    for (size_t i = 0; i < given_.size(); i++) {
      if (given_[i].isDevice()) device_ = given_[i].toDevice().index();
      for (const auto& tensor : tensors_in(given_[i])) {
        if (tensor.is_cuda() && device_ < 0) device_ = tensor.get_device();
        bool is_allowed = tensor.is_cuda() ? tensor.get_device() == device_
                                           : tensor.dim() == 0 || given_[i].isOptionalTensorList();
        if (!is_allowed) other = tensor.device();
      }
    }
    device_ = checked_device(device_);
    TORCH_CHECK(!other, "Expected all tensors to be on the same device, but found at least two devices, ",
                cuda_device(device_), " and ", *other, "! (when checking the arguments of ", schema_.name(),
                ")");
  }

  c10::IValue for_cpu(size_t i) const {
    const auto& value = given_[i];
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (schema_.arguments()[i].name() == "generator") {
      auto generator = value.isNone() ? default_generator(device_) : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator.get<Generator>()->for_kernel();
    }
    OnlyCpuKernels only_cpu;
    if (unsized_outs_.contains(i)) return at::empty({0}, value.toTensor().scalar_type());
    return map_tensors(value, [](const at::Tensor& tensor) {
      if (tensor.is_cuda()) return host_view(tensor);
      // The host may change its tensor before the kernel runs, and a stream must hold no Python object.
      auto copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    });
  }

  std::optional<size_t> returned_argument(size_t result) const {
    const auto* alias = schema_.returns()[result].alias_info();
    for (size_t i = 0; alias && i < given_.size(); i++)
      if (const auto* other = schema_.arguments()[i].alias_info(); other && *other == *alias) return i;
    return {};
  }

  bool makes_outputs() const {
    return !unsized_outs_.empty() ||
           std::ranges::any_of(schema_.returns(), [](const auto& result) { return !result.alias_info(); });
  }

  // Whether the host needs the data, as for `item` and `nonzero`. `index` has called `nonzero` on any mask.
  bool reads_back() const {
    return op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && schema_.name() != "aten::index");
  }

  Stack run_now(Stack stack) const {
    OnlyCpuKernels only_cpu;
    op_.callBoxed(&stack);
    return stack;
  }

  // Outputs need their shapes before the kernel's turn, so it also runs now, on whatever the inputs hold.
  Stack run_for_shapes(Stream& stream) const {
    try {
      return run_now(copy_of_state());
    } catch (const c10::Error&) {
      // Some kernels check their data, which may not be there yet.
      if (stream.is_capturing()) throw;
      await(stream.record());
      return run_now(copy_of_state());
    }
  }

  // The arguments, with copies of those that the kernel changes. Batch norm's schema omits its statistics.
  Stack copy_of_state() const {
    OnlyCpuKernels only_cpu;
    Stack copies = arguments_;
    for (size_t i = 0; auto& value : copies) {
      const auto& declared = schema_.arguments()[i++];
      if (value.isGenerator())
        value = value.toGenerator().clone();
      else if (declared.alias_info() || declared.name().starts_with("running_"))
        value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.clone(); });
    }
    return copies;
  }
};

inline void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  auto given = torch::jit::pop(*stack, op.schema().arguments().size());
  for (auto& result : Call(op, std::move(given)).launch()) stack->push_back(std::move(result));
}

// For operators that touch no data.
inline void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(kCpuKeys, stack);
}

// The CPU's kernel takes no generator, and would draw from the host's.
inline std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                                  std::optional<bool> train) {
  if (!train.value_or(true)) p = 0;
  auto mask = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input * mask * (p < 1 ? 1 / (1 - p) : 0), mask};
}

// On CUDA torch would ask for a conversion from half precision inside the kernel, which the CPU's lacks.
template <at::Tensor (*kernel)(const at::Tensor&, int64_t, bool)>
at::Tensor convert_first(const at::Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype) {
  return kernel(input.to(dtype.value_or(input.scalar_type())), dim, false);
}

inline void add_softmax(torch::Library& library) {
  library.impl("softmax.int", convert_first<at::_softmax>);
  library.impl("log_softmax.int", convert_first<at::_log_softmax>);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_operator>());
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { add_softmax(library); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  add_softmax(library);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("native_dropout", dropout);
  library.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  // The `out` forms of these CPU kernels resize their output twice, with a warning.
  for (auto* name : {"mse_loss", "smooth_l1_loss"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_operator>());
  for (auto* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
        "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_metadata>());
}

}  // namespace sim
