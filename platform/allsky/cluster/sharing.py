"""Making sure, before a run starts, that every node sees what it must."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from allsky.buckets import in_bucket
from allsky.errors import UserError


def on_node(node_id: str | None = None) -> NodeAffinitySchedulingStrategy:
    """By default, this process's node."""
    return NodeAffinitySchedulingStrategy(
        node_id or ray.get_runtime_context().get_node_id(), soft=False
    )


def require_shared(read: Mapping[Path, str], written: Mapping[Path, str]) -> None:
    """Refuse folders that another node lacks. Each is given with the way to mend that.

    A copy on every node will do for one that is only `read`.
    """
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not others:
        return
    with ExitStack() as stack:
        probes = {str(folder): (folder, fix) for folder, fix in read.items()}
        for folder, fix in written.items():
            if not in_bucket(folder):
                folder.mkdir(parents=True, exist_ok=True)
                mark = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix="."))
                probes[mark.name] = folder, fix
        if not (paths := [path for path in probes if not in_bucket(path)]):
            return
        # A lambda, so that each node needs no more than Python to answer.
        unseen = ray.remote(num_cpus=0)(lambda: [p for p in paths if not Path(p).exists()])
        asked = [unseen.options(scheduling_strategy=on_node(n["NodeID"])).remote() for n in others]
        for node, answer in zip(others, asked, strict=True):
            with suppress(ray.exceptions.RayError):  # the node has gone since
                if missing := [probes[path] for path in ray.get(answer)]:
                    raise UserError(
                        f"This cluster has several nodes, and {node['NodeManagerAddress']} does "
                        "not share this one's disk. "
                        + " ".join(f"It cannot see {folder}: {fix}." for folder, fix in missing)
                    )
