"""What `Generation` does with a model's own settings, and fp16 training."""

import copy
import logging

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib.step.step import Step

transformers = pytest.importorskip("transformers")
OPTIONS = {"workload": bl.Generation(4), "devices": "cpu", "warmup": 0, "steps": 2, "isolate": False}
IDS = torch.tensor([[0, 1, 0, 2]])


def gpt(**generation):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=15, eos_token_id=15)
    model = transformers.GPT2LMHeadModel(config)
    vars(model.generation_config).update(generation)
    return model


@pytest.mark.parametrize("setting", [{"num_beams": 3}, {"use_cache": False}], ids=str)
def test_a_setting_is_obeyed_in_the_sample_and_in_the_config(setting):
    greedy, in_sample, in_config = (
        bl.benchmark(model, {"input_ids": IDS, **given}, metrics=("compute", "speed"), **OPTIONS)
        for model, given in ((gpt(), {}), (gpt(), setting), (gpt(**setting), {}))
    )
    assert in_config.compute.macs == in_sample.compute.macs > greedy.compute.macs
    assert greedy.environment["version.transformers"] == transformers.__version__


@pytest.mark.parametrize("how", ["prompt_lookup_num_tokens", "assistant_model"])
def test_guessing_ahead_gives_the_tokens_of_plain_decoding(how):
    model = gpt().eval()
    guessing = {"input_ids": IDS.repeat(1, 3), how: 3 if how.startswith("prompt") else gpt().eval()}
    plain = Step.of(model, IDS.repeat(1, 3), workload=bl.Generation(4)).call()
    assert torch.equal(Step.of(model, guessing, workload=bl.Generation(4)).call(), plain)
    speed = bl.benchmark(model, guessing, metrics="speed", strict=True, **OPTIONS).speed["cpu"]
    assert speed.tokens_per_s == pytest.approx(4e3 / speed.mean_ms) and 0 < speed.ttft_ms < speed.p50_ms


def test_token_zero_is_no_padding_and_a_length_in_the_config_is_not_warned_of(caplog, monkeypatch):
    def sees_all(module, args, kwargs):
        assert kwargs.get("attention_mask") is None or kwargs["attention_mask"].all()

    model = gpt(min_length=2, max_length=30)
    model.register_forward_pre_hook(sees_all, with_kwargs=True)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    bl.benchmark(model, IDS, metrics="speed", strict=True, **OPTIONS)
    assert "_length" not in caplog.text and model.generation_config.max_length == 30


def test_generation_compiles_itself_where_the_users_own_call_would(monkeypatch):
    settings = transformers.CompileConfig()
    settings._compile_all_devices = True
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    for config, count in [({"disable_compile": True}, 0), ({}, 1)]:
        model = gpt(cache_implementation="static", compile_config=settings, **config)
        assert bl.benchmark(model, IDS, metrics="speed", strict=True, **OPTIONS).speed["cpu"].tokens_per_s > 0
        assert len(compiled) == count


def test_a_model_that_samples_agrees_with_its_copy_and_counts_every_sequence():
    model = gpt(do_sample=True, num_return_sequences=3)
    found = bl.compare({"one": model, "copy": copy.deepcopy(model)}, IDS, metrics="speed", **OPTIONS)
    speed = found.results["copy"].speed["cpu"]
    assert found.agreement["copy"].agrees and speed.tokens_per_s == pytest.approx(3 * 4 * 1e3 / speed.mean_ms)


def test_an_encoder_that_is_not_compiled_is_named():
    config = transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, d_kv=4, num_layers=1, decoder_start_token_id=0)
    options = OPTIONS | {"workload": bl.Generation(1), "backend": bl.Compile(backend="eager")}
    result = bl.benchmark(transformers.T5ForConditionalGeneration(config), IDS, metrics="speed", **options)
    assert result.speed["cpu"].notes[0].code == "decoder_only"


@pytest.mark.parametrize(("allowed", "status"), [(range(20), "ok"), ([25], "unsupported")])
@pytest.mark.filterwarnings("ignore::benchmark_lib.BenchmarkWarning")
def test_whisper_is_measured_unless_it_starts_a_new_segment(allowed, status):
    sizes = {"vocab_size": 32, "num_mel_bins": 4, "d_model": 8, "max_source_positions": 8, "max_target_positions": 16}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 8}
    tokens = {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens))
    suppressed = [token for token in range(32) if token not in allowed]
    model.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=20, suppress_tokens=suppressed, **tokens
    )
    result = bl.benchmark(model, {"input_features": torch.ones(1, 4, 16)}, metrics="speed", **OPTIONS)
    assert result.speed["cpu"].status == status, result.reasons()


@pytest.mark.parametrize(("precision", "scales"), [("fp16", True), ("bf16", False)])
def test_training_in_fp16_scales_its_gradients_and_skips_no_step(precision, scales):
    options = {"workload": bl.Training(), "precision": precision, "isolate": False}
    with torch.profiler.profile() as profile:
        bl.measure_speed(torch.nn.Linear(8, 8), torch.ones(2, 8), steps=3, warmup=0, **options)
    names = [event.name for event in profile.events()]
    assert any("unscale" in name for name in names) == scales and names.count("Optimizer.step#AdamW.step") == 4


def test_every_sequence_that_is_returned_counts():
    sample = {"input_ids": IDS, "do_sample": True, "num_return_sequences": 3}
    speed = bl.benchmark(gpt(), sample, metrics="speed", **OPTIONS).speed["cpu"]
    assert speed.tokens_per_s == pytest.approx(3 * 4 * 1e3 / speed.mean_ms)
