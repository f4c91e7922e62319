import copy
from functools import partial

import pytest
import torch
from helpers import QUICK, all_finite, build_case, dynamic_int8, mlp, quick_benchmark
from torch import nn

import benchmark_lib as bl

MIB = 2**20
X = torch.linspace(-1, 1, 64).view(4, 16)


def training_macs(model, sample):
    record = bl.measure_compute(model, sample, workload=bl.Training(), isolate=False)
    assert record.uncounted == ()
    return record.macs


@pytest.mark.parametrize("isolate", [True, False])
def test_training_gives_every_metric_and_changes_no_weight(isolate):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4)).eval()
    before = copy.deepcopy(model.state_dict())
    workload = bl.Training(nn.CrossEntropyLoss(), torch.optim.Adam, target=torch.arange(4))
    with torch.inference_mode(not isolate):
        result, warned = quick_benchmark(model, X, workload=workload, isolate=isolate, steps=1)
    speed = result.speed["cpu"]
    assert not warned and all_finite(result.memory["cpu"]) and all_finite(result.energy["cpu"])
    assert 0 < speed.forward_ms + speed.backward_ms + speed.optimizer_ms <= speed.p50_ms
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


def test_a_step_really_trains():
    losses, model = [], mlp()

    def loss(output):
        assert model.training
        losses.append(value := output.square().mean())
        return value

    bl.measure_speed(model, X, workload=bl.Training(loss, partial(torch.optim.SGD, lr=0.1)), isolate=False, **QUICK)
    # The first call, the warm-up, three timed ones, and one that counts the MACs for the MFU.
    assert len(losses) == 6 and all(later < earlier for earlier, later in zip(losses, losses[1:], strict=False))


@pytest.mark.parametrize(("optimizer", "state_mib"), [(torch.optim.SGD, 0), (torch.optim.Adam, 6)])
def test_training_memory_is_split_into_parts_that_add_up(optimizer, state_mib):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    model[0].requires_grad_(False)
    memory = bl.measure_memory(model, torch.ones(2048, 512), workload=bl.Training(optimizer=optimizer))
    assert (memory.weights_mib, memory.gradients_mib, memory.growth_mib) == (4, 3, 0)
    assert memory.optimizer_mib == pytest.approx(state_mib, abs=0.001) and memory.activations_mib > 3 * 4
    assert memory.peak_mib == pytest.approx(4 + 3 + memory.optimizer_mib + memory.activations_mib + 4)


@pytest.mark.parametrize("name", ["mlp", "conv_grouped", "conv_depthwise", "conv_transposed", "conv3d", "sdpa_gqa"])
def test_the_backward_pass_is_twice_the_forward(name):
    model, inputs, macs, _ = build_case(name)
    assert training_macs(model, inputs.args[0].requires_grad_()) == 3 * macs


def test_gradients_that_nothing_needs_are_not_counted():
    assert training_macs(mlp(), X) == 4 * (2 * 256 + 3 * 64)
    assert training_macs(nn.Conv2d(4, 8, 3, groups=2), torch.ones(1, 4, 5, 5)) == 2 * 9 * 144


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_counts_the_same_whichever_kernel_runs(dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
    assert training_macs(layer, torch.ones(1, 10, 16, requires_grad=True)) == 3 * (13_440 + 10 * 2 * 16 * 32)


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_fused_lstm_counts_as_the_plain_one(needs_gradient):
    lstm, x = nn.LSTM(4, 8, num_layers=2, bidirectional=True), torch.ones(5, 3, 4, requires_grad=needs_gradient)
    fused = training_macs(lstm, x)
    with torch.backends.mkldnn.flags(enabled=False):
        assert training_macs(lstm, x) == fused


def test_int8_cannot_train_and_qat_can():
    result, warned = quick_benchmark(dynamic_int8(mlp()), X, workload=bl.Training())
    assert (result.size.status, result.compute.status, result.speed["cpu"].status) == ("ok", *["unsupported"] * 2)
    assert len(warned) == 1
    assert quick_benchmark(*build_case("qat_prepared")[:2], workload=bl.Training())[1] == []


def test_training_under_compare_and_a_backend():
    candidates = {"eager": mlp(), "compiled": bl.Candidate(mlp(), backend=bl.Compile(backend="aot_eager"))}
    candidates["bf16"] = bl.Candidate(mlp(), precision="bf16")
    comparison = bl.compare(candidates, X, workload=bl.Training(), devices="cpu", metrics="speed", **QUICK)
    for name in ("compiled", "bf16"):
        speed = comparison.results[name].speed["cpu"]
        assert comparison.agreement[name].agrees and speed.matches_eager and speed.backward_ms > 0


def test_wrong_arguments():
    for wrong in ({"optimizer": torch.optim.SGD(mlp().parameters())}, {"loss": nn.MSELoss}):
        with pytest.raises(TypeError):
            bl.Training(**wrong)
    with pytest.raises(ValueError, match="new_tokens"):
        bl.Generation(0)
    with pytest.raises(bl.UnsupportedDeviceError, match="`generate`"):
        bl.measure_speed(mlp(), X, workload=bl.Generation())


@pytest.fixture
def gpt():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


IDS = torch.ones(3, 5, dtype=torch.long)


def test_a_hugging_face_loss_is_used(gpt):
    result, warned = quick_benchmark(gpt, {"input_ids": IDS, "labels": IDS}, workload=bl.Training())
    assert not warned and result.memory["cpu"].gradients_mib * MIB == 4 * result.size.num_params


@pytest.mark.parametrize("isolate", [True, False])
def test_generation_is_exact_whatever_end_the_models_config_sets(gpt, isolate):
    gpt.generation_config.update(do_sample=True, max_time=1e-9, eos_token_id=[*range(7)])
    sample = {"input_ids": IDS, "attention_mask": IDS}
    result, warned = quick_benchmark(gpt, sample, workload=bl.Generation(6), isolate=isolate, steps=1)
    speed, energy = result.speed["cpu"], result.energy["cpu"]
    assert not warned and "forward" not in vars(gpt)
    assert 0 < speed.ttft_ms + 5 * speed.tpot_ms <= speed.p50_ms
    assert speed.tokens_per_s == pytest.approx(18_000 / speed.p50_ms) and energy.joules_per_token == energy.joules / 18
    assert result.memory["cpu"].kv_cache_mib * MIB == 2 * 2 * 3 * 10 * 16 * 4
    attention = 2 * 2 * 16 * (25 + sum(range(6, 11)))
    assert result.compute.macs == 3 * (10 * 2 * 12 * 256 + attention + 6 * 16 * 8)


def test_an_encoder_decoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    result, warned = quick_benchmark(t5, IDS, workload=bl.Generation(4))
    assert not warned and result.memory["cpu"].kv_cache_mib * MIB == 2 * 3 * (4 + 5) * 16 * 4


def test_generation_under_compare_and_a_backend(gpt):
    candidates = {"eager": gpt, "compiled": bl.Candidate(gpt, backend=bl.Compile(backend="eager"))}
    comparison = bl.compare(candidates, IDS, workload=bl.Generation(2), devices="cpu", metrics="speed", **QUICK)
    assert (
        comparison.agreement["compiled"].argmax_match == 1 and comparison.results["compiled"].speed["cpu"].ttft_ms > 0
    )
