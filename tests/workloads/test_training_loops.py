"""Targets, accumulation, frozen parts, a user's own step, and tuning a loop."""

import copy
import math
import time

import loaders
import pytest
import torch
from helpers import QUICK, quick_benchmark
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmark_lib import (
    CustomStep,
    Samples,
    Stream,
    Training,
    diagnose,
    load,
    measure_compute,
    measure_memory,
    measure_speed,
    sweep_batch_sizes,
    tune,
)
from benchmark_lib.base.notes import code_of
from benchmark_lib.base.progress import Progress
from benchmark_lib.data.judgements import Speedup
from benchmark_lib.data.recipe import LoopRecipe, Recipe
from benchmark_lib.devices.device import CPU
from benchmark_lib.engine import retrained
from benchmark_lib.engine.subject import Subject
from benchmark_lib.options import Options
from benchmark_lib.questions.tune.following import Follow
from benchmark_lib.questions.tune.loop_trials import LoopTrials
from benchmark_lib.runner import run_on_devices

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def codes(record):
    return [note.code for note in record.notes]


def blocks(width=16, count=3):
    torch.manual_seed(0)
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(), nn.GELU()) for _ in range(count)]
    )


def test_each_batch_gets_its_own_target():
    def loss(output, target):
        assert len(target) == len(output) == target[0]
        return output.sum()

    data = Samples([(torch.ones(rows, 4), torch.full((rows,), rows)) for rows in (1, 2, 3)], with_targets=True)
    result, warned = quick_benchmark(nn.Linear(4, 2), data, workload=Training(loss))
    assert not warned and result.compute.macs == 2 * 2 * 8 and not result.compute.uncounted
    assert measure_speed(nn.Linear(4, 2), data, **QUICK).batch_size == 2
    with pytest.raises(ValueError, match="targets of its own"):
        measure_speed(nn.Linear(4, 2), data, workload=Training(target=torch.ones(1)))


def test_a_sweep_resizes_the_targets_too():
    data = Samples([(torch.ones(2, 4), torch.arange(2))], with_targets=True)
    found = sweep_batch_sizes(nn.Linear(4, 2), data, [3], workload=Training(), metrics="compute", devices="cpu")
    assert found.results[0].compute.macs == 2 * 3 * 8


def test_an_update_takes_that_many_different_batches():
    class Recording(torch.optim.SGD):
        def step(self):
            updates.append((seen[-3:], model.weight.grad.item()))

    def loss(output, target):
        seen.append(target)
        return output.sum()

    seen, updates = [], []
    model = nn.Linear(1, 1, bias=False)
    data = Samples([(torch.full((2, 1), float(n)), n) for n in range(5)], with_targets=True)
    training = Training(lambda output, target: loss(output, target), lambda weights: Recording(weights), accumulate=3)
    speed = measure_speed(model, data, workload=training, isolate=False, steps=5, warmup=0)
    timed = [(batches, gradient) for batches, gradient in updates if len(set(batches)) == 3]
    assert len(timed) == 5 and all(gradient == pytest.approx(2 * sum(batches) / 3) for batches, gradient in timed)
    assert (speed.batches_per_step, speed.batch_size) == (3, 2) and "accumulated" in codes(speed)
    assert speed.samples_per_s == pytest.approx(6e3 / speed.mean_ms)


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))

    def forward(self, x):
        if torch.is_grad_enabled():
            assert self.head.training and self.backbone[1].training == self.wanted
        return self.head(self.backbone(x))


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("switched_off", ["backbone", "all", "nothing"])
def test_a_frozen_part_in_eval_mode_stays_so(switched_off, isolate):
    model = Probe()
    {"backbone": model.backbone, "all": model, "nothing": nn.Identity()}[switched_off].eval()
    model.wanted = switched_off == "nothing"
    modes = [module.training for module in model.modules()]
    result, warned = quick_benchmark(model, X, workload=Training(), isolate=isolate)
    assert not warned and [module.training for module in model.modules()] == modes
    assert ("left_in_eval" in codes(result.speed["cpu"])) != model.wanted


class Lora(nn.Module):
    def __init__(self, width=64, rank=2):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False).requires_grad_(False)
        self.down = nn.Linear(width, rank, bias=False)
        self.up = nn.Linear(rank, width, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_lora_pays_for_no_gradient_of_a_frozen_weight():
    result, _ = quick_benchmark(nn.Sequential(Lora(), Lora()), torch.ones(1, 64), workload=Training())
    base, adapter = 64 * 64, 64 * 2
    assert result.compute.macs == (base + 5 * adapter) + (2 * base + 6 * adapter)
    memory = result.memory["cpu"]
    assert memory.gradients_mib * 2**20 == 4 * adapter * 4 and memory.optimizer_mib < 2.01 * memory.gradients_mib


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.rest = blocks()
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        return self.rest(x) if self.reentrant is None else checkpoint(self.rest, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_in_the_macs_and_not_in_the_mfu(reentrant):
    plain = measure_compute(Checkpointed(None), X, workload=Training())
    result, _ = quick_benchmark(Checkpointed(reentrant), X, workload=Training(), metrics=("compute", "speed"))
    assert math.isnan(plain.recomputed_macs) and result.compute.recomputed_macs == 3 * 8 * 16 * 16
    assert result.compute.macs - result.compute.recomputed_macs == plain.macs
    speed = result.speed["cpu"]
    if "no_ceiling" in codes(speed):
        assert math.isnan(speed.mfu)
    else:
        assert speed.mfu * speed.ceiling_gflops * speed.mean_ms * 1e6 == pytest.approx(plain.flops)
        assert speed.ceiling_dtype == "float32"


class Tagger(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def test_tokens_leave_out_the_padding():
    sample = {"input_ids": torch.ones(2, 4).long(), "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]])}
    speed = measure_speed(Tagger(3, 2), sample, workload=Training(accumulate=2), **QUICK)
    assert speed.tokens_per_s == pytest.approx(1e3 * 10 / speed.mean_ms)
    by_position = measure_speed(Tagger(3, 2), tuple(sample.values()), workload=Training(), **QUICK)
    assert by_position.tokens_per_s == pytest.approx(1e3 * 5 / by_position.mean_ms)
    assert math.isnan(measure_speed(nn.Linear(16, 2), X, workload=Training(), **QUICK).tokens_per_s)


class Trainer:
    def __init__(self, clears_first):
        self.model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512, affine=False))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.clears_first = clears_first
        self.losses = []

    def step(self, x, y):
        if self.clears_first:
            self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        if not self.clears_first:
            self.optimizer.zero_grad()
        self.losses.append(loss.item())
        return loss

    def state(self):
        parts = [self.model.state_dict(), self.optimizer.state_dict()["state"], self.model[0].weight.grad]
        return copy.deepcopy([parts, (self.optimizer.param_groups[0]["lr"], self.scheduler.state_dict(), self.losses)])


BATCH = (torch.randn(4, 512), torch.arange(4))


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_custom_step_leaves_its_state_as_it_was(isolate, steps_before, recwarn):
    trainer = Trainer(clears_first=True)
    for _ in range(steps_before):
        trainer.step(*BATCH)
    tensors, plain = trainer.state()
    result, warned = quick_benchmark(trainer.step, BATCH, workload=CustomStep(), isolate=isolate)
    torch.testing.assert_close(trainer.state()[0], tensors, rtol=0, atol=0)
    assert trainer.state()[1] == plain and not warned
    assert not [warning for warning in recwarn if "optimizer.step()" in str(warning.message)]
    speed = result.speed["cpu"]
    assert speed.batch_size == 4 and min(speed.forward_ms, speed.backward_ms, speed.optimizer_ms) > 0
    assert (result.compute.macs, result.compute.uncounted) == (2 * 4 * 512 * 512, ())
    assert result.size.num_params == 512 * 512


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_custom_step_has_the_memory_of_the_same_built_in_one(clears_first):
    trainer = Trainer(clears_first)
    own = measure_memory(trainer.step, BATCH, workload=CustomStep())
    built_in = measure_memory(trainer.model, BATCH[0], workload=Training(target=BATCH[1]))
    assert (own.gradients_mib, own.lower_bounds, own.growth_mib) == (1, (), 0)
    for name in ("peak_mib", "weights_mib", "optimizer_mib", "activations_mib"):
        assert getattr(own, name) == pytest.approx(getattr(built_in, name), abs=0.02), name


def test_a_custom_step_reads_a_stream_and_is_diagnosed():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        x, y = batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    stream = Stream(DataLoader(loaders.Points(), 8))
    assert measure_speed(step, stream, workload=CustomStep(), **QUICK).batch_size == 8
    found = diagnose(step, stream, workload=CustomStep(), max_time=0.1, limits={"memory_cpu_peak_mib": 1e-6})
    assert min(found.parts_ms[part] for part in ("data", "forward", "backward", "update")) > 0
    assert found.findings[0].code == "over_memory_limit"


def test_an_optimizer_reaches_the_worker_with_its_own_attributes():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})
            self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)

        def step(self):
            self.inner.step()

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = nn.Linear(512, 512, bias=False)
    optimizer = Wrapper(model.parameters())
    assert measure_memory(step, BATCH[0], workload=CustomStep()).optimizer_mib == 1


@pytest.mark.parametrize("start", [0, 1])
def test_a_step_that_updates_on_some_calls_is_measured_over_its_cycle(start):
    def step(batch):
        model(batch["x"]).sum().backward()
        if next(numbers) % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    numbers = iter(range(start, 10**6))
    result, _ = quick_benchmark(step, {"x": BATCH[0]}, workload=CustomStep())
    built_in, _ = quick_benchmark(model, BATCH[0], workload=Training(torch.sum, accumulate=4))
    assert result.speed["cpu"].batches_per_step == 4 and result.compute.macs == built_in.compute.macs
    assert result.memory["cpu"].peak_mib == pytest.approx(built_in.memory["cpu"].peak_mib, abs=0.02)


def test_a_custom_step_that_is_only_a_model_is_told_so():
    assert "no_backward" in codes(measure_speed(nn.Linear(16, 2), X, workload=CustomStep(), **QUICK))


@pytest.mark.parametrize("has_bf16", [True, False])
def test_diagnose_measures_what_each_change_would_save(has_bf16, monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.diagnose.savings.has_native_bf16", lambda: has_bf16)
    model, x = blocks(64, 6), torch.ones(2048, 64)
    found = diagnose(model, x, workload=Training(), max_time=0.1, limits={"memory_cpu_peak_mib": 8})
    assert found.findings[0].code == "over_memory_limit" and list(found.parts_ms) == ["forward", "backward", "update"]
    assert found.savings_mib["checkpointing"] > found.peak_mib / 3 and found.savings_mib["bf16"] > found.peak_mib / 5
    assert abs(found.savings_mib["Adafactor"]) < 0.3
    assert ("emulated_bf16" in codes(found)) != has_bf16


def follows(model, training, **loop):
    subject = Subject.of(model, X, Options().updated(workload=training, isolate=False))
    recipes = [Recipe(loop=LoopRecipe()), Recipe(loop=LoopRecipe(**loop))]
    subjects = [retrained.Retrained(subject, recipe, subject.options)()[0] for recipe in recipes]
    task = Follow()
    return run_on_devices(subjects, [task], [CPU], subject.options, Progress(False)).record(task, CPU)


@pytest.mark.parametrize("loop", [{"is_fused": True}, {"autocast": "bf16"}, {"splits": 3}], ids=str)
def test_a_faithful_variant_follows(loop):
    found = follows(blocks(), Training(target=torch.arange(8)), **loop)
    assert found.agrees, found


def test_a_summed_loss_does_not_follow_in_parts():
    found = follows(blocks(), Training(lambda output: output.square().sum()), splits=2)
    assert found.status == "ok" and not found.agrees and found.relative_error == pytest.approx(0.5, abs=1e-3)


def test_a_wrong_update_does_not_follow(monkeypatch):
    monkeypatch.setattr(
        retrained, "with_fused_update", lambda one: torch.optim.AdamW(one.param_groups[0]["params"], 9e-4)
    )
    found = follows(blocks(), Training(), is_fused=True)
    assert found.status == "ok" and not found.agrees


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent")


def test_tune_brings_a_loop_under_a_memory_limit(no_compiler, tmp_path):
    model, x = blocks(32, 6), torch.randn(2048, 32)
    training = Training(optimizer=torch.optim.RMSprop)
    limit_mib = 0.6 * measure_memory(model, x, workload=training).peak_mib
    before = copy.deepcopy(model.state_dict())
    decision = tune(model, x, workload=training, limits={"memory_cpu_peak_mib": limit_mib})
    assert decision.name not in (None, "original") and "fused optimizer" in decision.not_tried
    assert decision.comparison.results[decision.name].memory["cpu"].peak_mib <= limit_mib
    assert decision.comparison.agreement[decision.name].agrees
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    decision.save(tmp_path / "decision.json")
    loaded = load(tmp_path / "decision.json")
    assert loaded.recipe == decision.recipe and loaded.apply(model).training and loaded.plot().axes
    own = {"model": model, "optimizer": torch.optim.RMSprop(model.parameters()), "loader": DataLoader(x, 2048)}
    exec(decision.code, own)
    own["train_one_epoch"](lambda model, batch: model(batch).float().square().mean())
    assert own["optimizer"].state[model[0][0].weight]["step"] == 1
    with pytest.raises(ValueError, match="no file"):
        decision.export(tmp_path / "folder")


def test_tune_gives_a_slow_loader_workers(no_compiler):
    stream = Stream(DataLoader(loaders.Points(length=4000, read_s=0.02), 4), with_targets=True)
    decision = tune(nn.Linear(4, 2), stream, workload=Training(optimizer=torch.optim.RMSprop))
    assert decision.recipe.loop.loader["num_workers"] > 1 and "num_workers=" in decision.code


@pytest.mark.parametrize(
    ("verdict", "name"), [("inconclusive", "fused optimizer"), ("faster", "bf16 + fused optimizer")]
)
def test_autocast_stays_only_for_a_gain_that_was_shown(verdict, name, no_compiler, monkeypatch):
    def as_told(trials, variant, timing_s, time_s):
        raced.append(variant.name)
        speedup = Speedup(value=1.1, low=1.05 if verdict == "faster" else 0.9, high=1.2, verdict=verdict)
        if variant.loop.is_fused:
            speedup = Speedup(value=2.0, low=1.9, high=2.1, verdict="faster")
        return timed(trials, variant, 0.01, time_s).with_speedup(CPU, speedup)

    raced, timed = [], LoopTrials._timed
    monkeypatch.setattr(LoopTrials, "_timed", as_told)
    monkeypatch.setattr("benchmark_lib.questions.tune.loop_techniques.has_native_bf16", lambda: True)
    assert tune(blocks(), X, workload=Training(), isolate=False, threads=1).name == name
    assert raced.count("bf16") == (1 if verdict == "faster" else 2) and raced[-2:] == [name, name]


def test_tune_refuses_what_it_cannot_change():
    with pytest.raises(ValueError, match="Training"):
        tune(Trainer(True).step, BATCH, workload=CustomStep())
    with pytest.raises(ValueError, match="inference"):
        tune(blocks(), X, workload=Training(), score=len)


@pytest.mark.gpu
def test_a_custom_step_takes_its_optimizer_to_the_card():
    trainer = Trainer(clears_first=True)
    trainer.step(*BATCH)
    memory = measure_memory(trainer.step, BATCH, workload=CustomStep(), device="cuda")
    assert memory.optimizer_mib == pytest.approx(2, abs=0.01)


@pytest.mark.gpu
def test_a_loop_is_tuned_on_the_card():
    decision = tune(blocks(1024), torch.randn(512, 1024), workload=Training(), device="cuda", max_time=120)
    assert "fused optimizer" in decision.name and decision.comparison.results[decision.name].speed["cuda"].mfu > 0


@pytest.mark.parametrize("isolate", [True, False])
def test_a_schedule_that_ends_does_not_end_the_timing(isolate):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=10)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        scheduler.step()

    speed = measure_speed(step, torch.ones(2, 4), workload=CustomStep(), steps=30, isolate=isolate)
    assert (speed.calls, scheduler.last_epoch) == (30, 0)


class QuickerChannelsLast(nn.Conv2d):
    def forward(self, x):
        time.sleep(0.048 if self.weight.is_contiguous() else 0.04)
        return super().forward(x)


def test_a_stream_keeps_a_gain_that_only_a_race_can_show(no_compiler):
    stream = Stream(DataLoader(torch.randn(4000, 3, 4, 4), 2))
    training = Training(optimizer=torch.optim.RMSprop)
    decision = tune(QuickerChannelsLast(3, 4, 3), stream, workload=training, threads=1)
    assert "channels-last" in decision.name
    assert "raced_step" in map(code_of, decision.notes)
