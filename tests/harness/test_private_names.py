"""Every private name of torch's that the harness uses. A failure here names what a new torch moved."""

import ast
import gc
import inspect
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from harness import collectives
from harness.observe.loss import SUM, LossProbe
from harness.patching import around, uncompiled


@pytest.mark.parametrize(
    "name",
    [
        "torch:_C._current_graph_task_id",
        "torch:_C._dynamo.eval_frame.set_eval_frame",
        "torch:_C._has_storage",
        "torch:_C._is_tracing",
        "torch:_C.TensorBase._grad",
        "torch.utils.data.dataloader:_DatasetKind.Iterable",
        "torch:_C.DisableTorchFunction",
        "torch:UntypedStorage._cdata",
        "torch.nn:Module._apply",
        "torch:_C._FunctionBase._input_metadata",
        "torch:_C._FunctionBase._raw_saved_tensors",
        "torch:_C._are_functorch_transforms_active",
        "torch:_disable_dynamo",
        "torch._guards:CompileContext.try_get",
        "torch:_foreach_mul",
        "torch:_foreach_norm",
        "torch.amp:GradScaler._found_inf_per_device",
        "torch.autograd.graph:_engine_run_backward",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch.utils._pytree:tree_map_only",
        "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index",
        "torch:_foreach_copy_",
        "torch:_foreach_mul_",
        "torch.autograd:Variable._execution_engine.queue_callback",
        "torch:_C._autograd._get_sequence_nr",
        "torch.cuda:_device_count_amdsmi",
        "torch.cuda:_device_count_nvml",
        "torch.cuda:_is_compiled",
        "torch.cuda.memory:_get_device_index",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
        "torch.distributed:Work.wait",
        "torch.distributed._functional_collectives:AsyncCollectiveTensor.trigger_wait",
        "torch.distributed._functional_collectives:AsyncCollectiveTensor.wait",
        "torch.distributed.distributed_c10d:_update_default_pg",
        "torch.distributed.distributed_c10d:_world.pg_map",
        "torch._dynamo.callback:CompilationCallbackHandler.run_end_callbacks",
        "torch._dynamo.callback:CompilationCallbackHandler.run_start_callbacks",
        "torch._dynamo.utils:counters",
        "torch._dynamo.utils:get_compilation_metrics",
        "torch._dynamo:OptimizedModule._opt_mod_attributes",
        "torch.nn.modules.batchnorm:_BatchNorm",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "torch.nn.parallel:DistributedDataParallel._sync_buffers",
        "torch.overrides:_get_current_function_mode",
        "torch.serialization:default_restore_location",
        "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_get_data",
        "torch.utils.data:DataLoader._index_sampler.fget",
    ],
)
def test_the_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("torch._dynamo.output_graph", 'counters["stats"]["unique_graphs"] += 1'),
        ("torch.cuda:is_available", "torch._C._cuda_getDeviceCount()"),
        ("torch.cuda:_lazy_init", "torch._C._cuda_init()"),
        ("torch.cuda:_lazy_init", "for queued_call, orig_traceback in _queued_calls"),
        ("torch.distributed.distributed_c10d:_get_default_group", "is_initialized()"),
        ("torch.distributed.distributed_c10d:init_process_group", "_update_default_pg("),
        ("torch.distributed.fsdp._flat_param", "_is_flat_param"),
        ("torch.distributed.fsdp._common_utils", "_fsdp_flattened"),
        ("torch.nn:Module._call_impl", "**kwargs"),
        ("torch.nn:Module._call_impl", "hook_id in self._forward_hooks_always_called"),
        ("torch.nn:Module.register_buffer", "_non_persistent_buffers_set"),
        ("torch.serialization:save", "with _open_zipfile_writer(f)"),
        ("torch.serialization:save", "obj: object"),
        ("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter", "self._task_info[self._send_idx] ="),
        ("torch.amp:GradScaler.step", "_step_supports_amp_scaling"),
        ("torch:Tensor.backward", "torch.autograd.backward("),
        ("torch.amp:GradScaler.scale", "self._scale"),
    ],
)
def test_the_code_still_works_as_assumed(name, words):
    assert words in inspect.getsource(pkgutil.resolve_name(name))


def test_nccls_options_take_a_timeout():
    """A build without NCCL still ships its type stubs."""
    if torch.distributed.is_nccl_available():
        assert hasattr(torch.distributed.ProcessGroupNCCL.Options(), "_timeout")
    stubs = ast.parse((Path(torch.__file__).parent / "_C/_distributed_c10d.pyi").read_text())
    classes = {node.name: node for node in stubs.body if isinstance(node, ast.ClassDef)}
    assert "class Options(Backend.Options)" in ast.unparse(classes["ProcessGroupNCCL"])
    assert "def _timeout(self, val: timedelta)" in ast.unparse(classes["Backend"])


def test_a_constant_factor_can_be_read_from_the_graph():
    loss = torch.ones(3, requires_grad=True).mean()
    assert [LossProbe().capture(each, 0).factor for each in (loss, loss / 4, loss * 0.5)] == [
        1,
        0.25,
        0.5,
    ]


def test_a_graphs_nodes_are_numbered_in_order():
    first = torch.ones(3, requires_grad=True) * 2
    assert first.grad_fn._sequence_nr() < first.sum().grad_fn._sequence_nr()


def test_looking_for_dynamos_hook_drops_no_reference():
    """Before Python 3.12, the process aborts once None has none left."""
    call, calls = uncompiled(lambda: 1), 3000
    gc.collect()
    before = sys.getrefcount(None)
    assert sum(call() for _ in range(calls)) == calls
    assert sys.getrefcount(None) > before - calls / 2


def test_a_public_function_that_torch_has_dropped_is_not_patched():
    dropped = ModuleType("dropped")
    around(dropped, "load")(lambda original: None)
    assert not hasattr(dropped, "load")
    with pytest.raises(AttributeError):
        around(dropped, "_private")(lambda original: None)


def test_a_sum_can_be_read_from_the_graph():
    values = torch.ones(3, requires_grad=True)
    assert values.sum().grad_fn._saved_self_sym_sizes == (3,)
    assert torch.nn.functional.mse_loss(values, values, reduction="sum").grad_fn._saved_reduction == SUM


def test_a_group_counts_its_collectives():
    group = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
    group.allreduce([torch.ones(1)]).wait()
    assert collectives.count([group]) == 1
