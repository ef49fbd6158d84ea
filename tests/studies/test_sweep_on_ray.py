import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from allsky.api.sweep import sweep
from support import (
    json_from,
    run_command,
)
from sweeps import GRID, children, trained_steps, words

SCRIPT = """
import json, sys, time
import allsky, ray
from torch import nn
from allsky.api.sweep import sweep
from allsky.cluster.session import ray_session

class Mine(nn.Module):
    def __init__(self, inputs, outputs, width):
        super().__init__()
        self.body, self.head = nn.Conv2d(inputs, width, 1), nn.Conv2d(width, outputs, 1)

    def forward(self, x):
        if self.body.out_channels == 7 and ray.get_runtime_context().get_actor_id():
            raise RuntimeError("seven is unlucky")
        return self.head(self.body(x))

allsky.register_model("mine", Mine, width=4)
with ray_session():
    summaries = [sweep(*arguments) for arguments in json.loads(sys.argv[1])]
    time.sleep(3)
    free = ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
print(json.dumps({"summaries": summaries, "free": free}))
"""


def own_script(tmp_path, *sweeps):
    (tmp_path / "mine.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "mine.py", json.dumps(sweeps)]
    return json_from(subprocess.run(command, capture_output=True, text=True))


@pytest.mark.processes
def test_eight_trials_on_two_slots_and_a_fresh_database_and_a_search(
    chip_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("ALLSKY_HOME", str(tmp_path / "home"))
    common = {
        "recipe": "mine",
        "data.store": str(chip_store),
        "train.val_samples": 4,
        "study.slots": 2,
    }
    grid = (
        common
        | GRID
        | {"study.sizes": list(range(1, 9)), "study.budgets": [16, 32], "optimizer.warmup_steps": 1}
    )
    space = {"optimizer.rate": "1e-5..1e-1", "objective.mask_ratio": [0.3, 0.6]}
    search = common | {"study.space": space, "train.steps": 9, "study.trials": 6}
    output = own_script(
        tmp_path,
        ("svtoa-scaling", grid),
        ("search", search),
        ("search", search | {"study.trials": 8}),
    )
    scaling, first, second = output["summaries"]
    assert output["free"]

    ends = {(cell["size"] == "7", cell["status"], cell["reason"]) for cell in scaling["cells"]}
    assert ends == {(False, "finished", ""), (True, "failed", "seven is unlucky")}
    assert scaling["law"]["points"] == 14
    assert (
        sorted(run.info.status for run in children(scaling)) == ["FAILED"] * 2 + ["FINISHED"] * 14
    )

    assert {cell["status"] for cell in first["cells"]} == {"finished", "pruned"}
    assert second["cells"][:6] == first["cells"]
    assert len(children(second)) == len(second["cells"]) == 8
    assert trained_steps(second["folder"]) < 8 * 9


@pytest.mark.processes
def test_a_killed_sweep_is_finished_by_the_same_command_with_no_cell_repeated(on_chips, tmp_path):
    grid = GRID | {"study.budgets": [40, 80, 160], "study.slots": 1}
    arguments = ["sweep", "svtoa-scaling", *words(on_chips | grid), "--json"]
    with psutil.Popen([sys.executable, "-m", "allsky", *arguments]) as driver:
        while len(list(tmp_path.glob("*/cells/*/*/outcome.json"))) < 2:
            assert driver.poll() is None
            time.sleep(0.05)
        family = driver.children(recursive=True)
        training = {process.pid for process in family if "Implicit" in " ".join(process.cmdline())}
        assert training
        driver.send_signal(signal.SIGKILL)
    trainers = [process for process in family if process.pid in training]
    _, alive = psutil.wait_procs(trainers, timeout=20)
    assert {process.status() for process in alive} <= {psutil.STATUS_ZOMBIE}
    for process in family:  # Ray's agents take a minute to notice
        with suppress(psutil.NoSuchProcess):
            process.kill()
    ended = [file.with_name("metrics.jsonl") for file in tmp_path.glob("*/cells/*/*/outcome.json")]
    before = [file.read_bytes() for file in ended]

    summary = json_from(run_command(*arguments))
    assert 2 <= summary["kept"] == len(ended) < 6
    assert [file.read_bytes() for file in ended] == before
    assert [run.info.status for run in children(summary)] == ["FINISHED"] * 6

    refused = run_command(*arguments, "cluster.workers=4096", "study.seeds=1")
    assert (refused.returncode, "4096 workers" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_trials_of_two_workers_under_zero_give_the_losses_of_one_process(on_chips):
    changes = on_chips | GRID | {"study.sizes": 4}
    here = sweep("svtoa-scaling", changes | {"cluster.workers": 0})
    shutil.rmtree(here["folder"])
    on_ray = json_from(
        run_command("sweep", "svtoa-scaling", *words(changes), "cluster.workers=2", "--json")
    )
    assert [cell["loss"] for cell in on_ray["cells"]] == pytest.approx(
        [cell["loss"] for cell in here["cells"]], abs=1e-5
    )
