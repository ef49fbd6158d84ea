import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from allsky.models.folder import weightless_model
from allsky.train.optimizer import Optimizer
from allsky.train.optimizer_settings import OptimizerSettings
from allsky.train.pieces import whole_pieces
from allsky.train.world import World
from support import CPU, card_for


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 6))


def bound(model, dtype=torch.float32, **settings):
    optimizer = Optimizer(model, OptimizerSettings(**settings), World(CPU), dtype)
    optimizer.bind(whole_pieces(model))
    return optimizer


def take_step(model, optimizer, step, x):
    optimizer.zero_grad()
    (model(x).square().mean() * optimizer.loss_scale).backward()
    optimizer.begin_step(step, 0.01)
    optimizer.step()
    return optimizer.end_step()


# PyTorch's Muon orthogonalises in bfloat16, hence the looser match.
@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-6), ("muon", 1e-3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_updates_equal_pytorchs_with_clipping_and_loss_scaling(name, tolerance, dtype):
    model = network()
    reference, optimizer = copy.deepcopy(model), bound(model, dtype, name=name, clip_norm=0.1)
    weights, biases = ([getattr(reference[n], kind) for n in (0, 2)] for kind in ("weight", "bias"))
    theirs = [
        torch.optim.AdamW(biases, 0.01, (0.9, 0.99), weight_decay=0),
        torch.optim.AdamW(weights, 0.01, (0.9, 0.99), weight_decay=0.05)
        if name == "adamw"
        else torch.optim.Muon(weights, 0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(5):
        x = torch.randn(64, 12) * (1 + step)
        reference.zero_grad()
        reference(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        for each in theirs:
            each.step()
        assert take_step(model, optimizer, step, x).item() == pytest.approx(norm.item(), rel=0.01)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_an_overflow_changes_nothing_but_the_loss_scale(name):
    model = network()
    optimizer = bound(model, torch.float16, name=name)
    take_step(model, optimizer, 0, torch.randn(8, 12))
    before = copy.deepcopy((model.state_dict(), [optimizer.slots(p) for p in optimizer.pieces]))
    assert not take_step(model, optimizer, 1, torch.full((8, 12), torch.nan)).isfinite()
    after = (model.state_dict(), [optimizer.slots(p) for p in optimizer.pieces])
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert optimizer.loss_scale == 2**13


def test_only_the_large_matrices_decay():
    model = weightless_model(card_for())
    groups = Optimizer(model, OptimizerSettings(), World(CPU), torch.float32).param_groups
    decayed = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    names = {name for name, p in model.named_parameters() if id(p) in decayed}
    assert {".".join(name.split(".")[-2:]) for name in names} == {
        "proj.weight",
        "attn.qkv_weight",
        "fc1.weight",
        "fc2.weight",
        "reduction.weight",
        "head.weight",
    }


def test_a_constant_rate_warms_up_holds_and_cools_down():
    settings = OptimizerSettings(rate=2, schedule="constant", warmup_steps=2, final_rate_share=0.1)
    rates = [settings.rate_at(step, 20) for step in range(20)]
    cooldown = [0.2 + 1.8 * (1 - (step / 4) ** 0.5) for step in range(4)]
    assert settings.cooldown_start(20) == 16
    assert rates == pytest.approx([1, *[2] * 15, *cooldown])


@given(
    schedule=st.sampled_from(["cosine", "constant"]),
    warmup_steps=st.integers(0, 50),
    cooldown_share=st.floats(0, 1),
    steps=st.integers(1, 200),
    more_steps=st.integers(0, 200),
)
def test_longer_runs_have_the_same_rates_until_the_cooldown(steps, more_steps, **options):
    settings = OptimizerSettings(**options)
    short, long = ([settings.rate_at(s, n) for s in range(n)] for n in (steps, steps + more_steps))
    start = settings.cooldown_start(steps)
    assert 0 <= start <= steps
    assert short[:start] == long[:start]
    assert short[start:] == sorted(short[start:], reverse=True)
    assert all(0 < rate <= settings.rate for rate in short)
