"""What makes a step fast on a GPU. All but the marked tests check it on the CPU."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from allsky.models.blocks import repeated_blocks
from allsky.objectives.base import to_device
from allsky.train.world import World, local_device
from finetuning import tuning_job
from labelled import labelled_store
from support import CPU, gfm_job, job_for

PRESETS = ["svtoa-tiny", "svtoa-huge-paper", "weathergfm-tiny", "weathergfm-base-paper"]
LABEL_EXTENTS = {"labels-tiny": "pixel", "clouds-tiny": "curtain", "clouds-fcn-paper": "curtain"}
# Each of these makes the host wait for a value from the device.
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2"}
on_gpu = pytest.mark.skipif(local_device().type != "cuda", reason="there is no GPU")


@pytest.fixture
def started(chip_store, event_store, tmp_path):
    def start(preset, device=CPU, **changes):
        changes = {key.replace("_", ".", 1): value for key, value in changes.items()}
        if preset.startswith("svtoa"):
            job = job_for(chip_store, tmp_path, changes, preset)
        elif extent := LABEL_EXTENTS.get(preset):
            store = labelled_store(tmp_path / "labels.zarr", extent, counts=(2, 1, 1))
            job = tuning_job(store, tmp_path / "run", changes, preset=preset)
        else:
            job = gfm_job(event_store, tmp_path, preset, changes)
        loop, _ = job.start(World(device), lambda event: None)
        return loop, lambda number: loop.step(job.feed.training(number, 0, 1), number)

    return start


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.names.add(kernel.overloadpacket.__name__)
        return kernel(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("preset", [*PRESETS, *LABEL_EXTENTS])
def test_a_step_never_asks_the_device_for_a_value(started, preset, precision):
    _, step = started(preset, train_precision=precision, train_batch_size=2)
    with Kernels() as kernels:
        loss, _ = step(0)
    assert loss.dtype == torch.float32
    assert "_fused_adamw_" in kernels.names
    assert not kernels.names & WAITS


@pytest.mark.parametrize("preset", ["svtoa-tiny", "weathergfm-tiny"])
def test_blocks_train_as_whole_graphs(started, preset):
    loop, step = started(preset, train_precision="bfloat16", train_batch_size=2)
    first, *_, last = repeated_blocks(loop.engine.module)
    for block in (first, last):
        block.compile(fullgraph=True, backend="eager", dynamic=False)
    assert step(0)[0].isfinite()


@on_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_a_gpu_step_uses_fused_attention_in_bfloat16_and_never_waits(started, preset):
    loop, step = started(
        preset,
        local_device(),
        model_width=32,
        **({"model_decoder_width": 32} if "gfm-base" in preset else {}),
    )
    assert loop.engine.optimizer.dtype == torch.bfloat16
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused):
        step(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(1)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@on_gpu
@pytest.mark.gpu
def test_arrays_that_take_the_copy_stream_arrive_whole():
    arrays = [np.full(1 << 22, number, np.float32) for number in range(32)]
    sums = [to_device(array, local_device()).double().mean() for array in arrays]
    assert torch.stack(sums).tolist() == list(range(32))
