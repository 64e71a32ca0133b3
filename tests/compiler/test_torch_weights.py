"""The PyTorch back end always computes with a module's present weights and state."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn

import tuner
from benchmarks.torch_backend import left_to_pytorch
from tests.compiler.test_torch_backend import compiled, fresh, small  # noqa: F401
from tests.support import forbid_compiling, make_trial
from tuner.compiler.from_torch import runner, weights
from tuner.runtime.cpu.digest import Digest

pytestmark = pytest.mark.slow("traces whole models")


@pytest.fixture
def builds(monkeypatch):
    """A list that grows whenever a graph's weights are packed."""
    made, build = [], runner.Runner._build
    monkeypatch.setattr(runner.Runner, "_build", lambda *given: made.append(1) or build(*given))
    return made


def assert_same(model, module, *inputs):
    torch.testing.assert_close(model(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


def fused_step(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[2] = 1
    torch.optim.SGD([weight], lr=1, fused=True).step()


def through_numpy(weight):
    weight.detach().numpy().flat[weight.numel() // 3] += 5


UNCOUNTED = [lambda weight: weight.data[1:3].zero_(), fused_step, through_numpy]
LAYERS = {
    "packed": lambda: (nn.Linear(64, 48), torch.randn(4, 64)),
    "large, many rows": lambda: (nn.Linear(300, 300), torch.randn(40, 300)),
    "large, few rows": lambda: (nn.Linear(300, 300), torch.randn(3, 300)),
    "convolution": lambda: (nn.Conv2d(16, 16, 3), torch.randn(1, 16, 8, 8)),
    "folded batch norm": lambda: (small()[:2], torch.randn(1, 3, 9, 9)),
    "normalised": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(9, 9)), torch.ones(9)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_change_that_pytorch_does_not_count_is_seen(layer):
    module, x = LAYERS[layer]()
    model = compiled(module)
    for parameter in module.parameters():
        for edit in UNCOUNTED:
            for _ in range(2):  # a call with no change in between, so that it is packed again
                before = model(x)
            edit(parameter)
            expected = module(x)
            torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert not torch.allclose(expected, before)
    assert left_to_pytorch(partial(model, x)) == set()


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda module: module[0].weight[-1].mul_(3),
        lambda module: module[1].running_mean.add_(1),
        lambda module: module[1].train()(torch.randn(2, 8, 3, 3) + 9) is module.eval(),
        lambda module: module.load_state_dict(small().state_dict()),
        lambda module: module.load_state_dict(small().state_dict(), assign=True),
    ],
)
def test_changed_weights_are_packed_again(change, is_frozen, monkeypatch):
    module, x = small(), torch.randn(1, 3, 9, 9)
    model = compiled(module, frozen=is_frozen)
    before = model(x)
    forbid_compiling(monkeypatch)
    change(module)
    assert not torch.allclose(module(x), before)
    assert_same(model, module, x)


@pytest.mark.parametrize(
    ("is_frozen", "rows", "hashed"),
    [(True, 40, []), (False, 40, [400, 400_000]), (False, 2, [400])],
)
def test_only_what_is_packed_without_a_promise_is_hashed(is_frozen, rows, hashed, monkeypatch):
    sizes = []

    def watched(spans, threads):
        sizes.extend(size for _, size in spans)
        return Digest(spans, threads)

    monkeypatch.setattr(weights, "Digest", watched)
    module = nn.Sequential(nn.Embedding(50, 1000), nn.Linear(1000, 100))
    model, tokens = compiled(module, frozen=is_frozen), torch.arange(rows)
    assert_same(model, module, tokens)
    assert (sorted(sizes), left_to_pytorch(partial(model, tokens))) == (hashed, set())


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("outputs_first", [False, True])
def test_weight_is_read_in_place_however_it_lies(outputs_first, is_dynamic):
    weight = nn.Parameter(torch.randn(301, 303) / 17)

    def layer(x):
        return (x @ (weight.T if outputs_first else weight)).relu()

    model = torch.compile(layer, backend="tuner", dynamic=is_dynamic)
    for rows in (2, 5, 70) if is_dynamic else (5,):
        assert_same(model, layer, torch.randn(rows, weight.shape[outputs_first]))
    ops = {entry.op for entry in tuner.torch_report() if entry.source != "pytorch"}
    assert "transpose" not in ops or is_dynamic
    assert "dense_in_place" in ops or is_dynamic


def test_modules_of_one_class_keep_their_own_weights_packed(builds):
    pairs = [(module := nn.Linear(4, 4), compiled(module)) for _ in range(12)]
    for module, model in pairs * 2:
        assert_same(model, module, torch.randn(2, 4))
    assert len(builds) == 12


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.conv = (
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            nn.Conv2d(4, 4, 1),
        )
        self.register_buffer("state", torch.zeros(1, 16))
        self.register_buffer("bank", torch.zeros(100, 16))
        self.register_buffer("shift", torch.zeros(1, 4, 1, 1))
        self.hidden = torch.zeros(1, 16)

    def added(self, x, row):
        return self.second(self.first(x + self.state) + self.state)

    def recurrent(self, x, row):
        self.hidden = torch.tanh(self.first(x) + self.second(self.hidden))
        return self.hidden

    def banked(self, x, row):
        self.bank.index_copy_(0, row, x)
        torch._dynamo.graph_break()
        return self.first(x) @ self.bank.T

    def cached(self, x, row):
        y = self.first(x) + self.bank.sum(0)
        self.bank[row] = x
        return y

    def shifted(self, x, row):
        return self.conv(x.view(1, 4, 2, 2)) + self.shift


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("step", ["added", "recurrent", "banked", "cached", "shifted"])
def test_state_is_an_input_and_rebuilds_nothing(step, is_frozen, mode, builds):
    with mode():
        eager = copy.deepcopy(module := Stateful())
        model, counts = compiled(getattr(module, step), frozen=is_frozen), []
        for row in torch.arange(1, 7)[:, None]:
            assert_same(model, getattr(eager, step), x := torch.randn(1, 16), row)
            for each in (module, eager):
                each.state.data.copy_(x)
                each.shift.data += 1
            counts.append(len(builds))
    # Frozen, a buffer that is a layer's matrix is packed until it has been seen to keep changing.
    assert len(set(counts[2 if is_frozen and step == "banked" else 0 :])) == 1


def test_weight_that_keeps_changing_is_an_input_until_it_rests(builds):
    module, x = small(), torch.randn(1, 3, 9, 9)
    model = compiled(module)
    for _ in range(8):
        for parameter in module.parameters():
            parameter.data += 0.01
        assert_same(model, module, x)
    assert len(builds) == 3
    for _ in range(40):
        assert_same(model, module, x)
    assert (len(builds), left_to_pytorch(partial(model, x))) == (4, set())


def test_every_weight_is_seen_however_the_pieces_have_been_cut():
    class Joined(nn.Module):
        """The scale adjoins the linear layer only once the convolution has left the piece."""

        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(4, 4, 1), nn.Linear(4, 4)
            self.scale = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return self.linear(self.conv(x).sin().view(16, 4)) + x.view(16, 4) * self.scale

    module, x = Joined(), torch.randn(1, 4, 4, 4)
    model = compiled(module)
    for _ in range(4):
        module.conv.weight.data += 0.1
        assert_same(model, module, x)
    for parameter in module.parameters():
        parameter.data += 1
        assert_same(model, module, x)


@pytest.mark.parametrize("is_kept", [False, True])
def test_tensor_that_is_assigned_anew_for_each_call_stops_rebuilding(is_kept, builds):
    module, x, history = small(), torch.randn(1, 3, 9, 9), []
    model = compiled(module)
    for _ in range(8):
        module[1].running_mean = module[1].running_mean + 0.1
        history += [module[1].running_mean] if is_kept else []
        assert_same(model, module, x)
    assert len(builds) == 3


def test_replacing_what_is_not_packed_neither_rebuilds_nor_keeps_old_builds(builds):
    def watches():
        gc.collect()
        return sum(type(item) is weights.Watch for item in gc.get_objects())

    module, tokens = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8)), torch.arange(5)
    model, before = compiled(module), watches()
    for _ in range(6):
        module[0].weight = nn.Parameter(torch.randn(5, 8))
        assert_same(model, module, tokens)
    assert len(builds) == 1
    assert watches() <= before + 1


def test_parameter_with_no_memory_is_not_read():
    with torch.device("meta"):
        module, queries = nn.Linear(300, 300), nn.Parameter(torch.ones(40, 300))
    assert compiled(lambda x: module(queries) + x)(queries.detach()).shape == (40, 300)


class Rescaled(nn.Module):
    def __init__(self, is_scaled):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, bias=False)
        self.register_buffer("scale", torch.randn(1, 8, 1, 1) if is_scaled else None)
        self.register_buffer("shift", torch.randn(1, 8, 1, 1))

    def forward(self, x):
        y = self.conv(x)
        return ((y if self.scale is None else y * self.scale) + self.shift).relu()


@pytest.mark.parametrize(("is_scaled", "is_strict"), [(True, False), (True, True), (False, True)])
def test_log_with_buffers_folded_into_their_layer_is_still_exact(is_scaled, is_strict):
    module, x = Rescaled(is_scaled), torch.randn(1, 8, 6, 6)
    folded = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
    compiled(folded)(x)
    (schedule,) = (e.schedule for e in tuner.torch_report() if e.op == "group_conv2d")
    with tuner.Log() as log:
        log.add_device(schedule.target.device)
        log.add_trial(make_trial(schedule.workload, schedule.target, 1e-3))
    model = compiled(module, strict=is_strict)
    for _ in range(3):
        assert_same(model, module, x)
        module.shift.data += 1
    assert [e.source for e in tuner.torch_report() if e.op == "group_conv2d"][-1] == "exact"


def test_one_long_column_has_a_kernel():
    module = nn.Linear(70000, 1)
    assert_same(compiled(module), module, torch.randn(2, 70000))
    assert [e.source for e in tuner.torch_report() if e.op == "dense_in_place"] == ["generated"]
