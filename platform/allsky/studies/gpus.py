"""The GPUs that a run can be planned for by name. Nothing here was measured by allsky."""

from dataclasses import dataclass, replace

from allsky.errors import UserError, listing


@dataclass(frozen=True)
class Gpu:
    """One device, as PyTorch sees it."""

    name: str
    memory_gb: float
    tflops: float
    """The maker's peak for dense 16-bit matrix products."""
    float32_tflops: float
    price_per_hour: float | None
    """A round figure for renting one on demand, in US dollars."""
    bfloat16: bool = True


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 16, 65, 8.1, 0.5, bfloat16=False),
        Gpu("v100-16", 16, 125, 15.7, 1, bfloat16=False),
        Gpu("v100-32", 32, 125, 15.7, 1.5, bfloat16=False),
        Gpu("l4", 24, 121, 30, 1),
        Gpu("a10g", 24, 70, 35, 1),
        Gpu("l40s", 48, 362, 92, 2),
        Gpu("a100-40", 40, 312, 19.5, 2),
        Gpu("a100-80", 80, 312, 19.5, 2.5),
        Gpu("h100", 80, 989, 67, 4),
        Gpu("h200", 141, 989, 67, 5),
        # An MI250X is two devices, each with half of the card's memory and speed.
        Gpu("mi250x", 64, 191, 24, 1.5),
        Gpu("mi300x", 192, 1307, 163, 4),
    )
}


def find_gpu(name: str, memory_gb: float | None = None, tflops: float | None = None) -> Gpu:
    """A row of the table with any figures that are given, or a new row made of them."""
    key = "-".join(name.lower().replace("_", " ").split()).removesuffix("gb")
    if known := GPUS.get(key):
        gpu = replace(known, memory_gb=memory_gb or known.memory_gb)
        return replace(gpu, tflops=tflops, float32_tflops=tflops) if tflops else gpu
    if memory_gb and tflops:
        return Gpu(name, memory_gb, tflops, tflops, None)
    if sizes := [known for known in GPUS if known.startswith(f"{key}-")]:
        raise UserError(f"The {name} comes with more or less memory. Say {' or '.join(sizes)}.")
    raise UserError(
        f"Unknown GPU '{name}'. Known: {listing(GPUS, most=len(GPUS))}. For any other, add "
        "--gpu-memory GB and --gpu-tflops PEAK."
    )
