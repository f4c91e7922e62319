"""Predictions for generation, autocast, experts and a card. The allocator is the oracle where there is one."""

import json
import math

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.cli.hubs import load_from_hub
from benchmark_lib.ops import decoding

transformers = pytest.importorskip("transformers")
WHISPER_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
SIZES = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
IDS = torch.randint(5, 400, (4, 96), generator=torch.Generator().manual_seed(0))
LABELLED = {"input_ids": IDS, "labels": IDS}


def language_model(device, kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config)


def memory(model, sample, **options):
    return bl.measure_memory(model, sample, isolate=False, **options)


def assert_predicted(build, sample, device="cpu", **options):
    real, predicted = (memory(build(place), sample, device=device, **options) for place in ("cpu", "meta"))
    assert predicted.predicted and predicted.peak_mib == pytest.approx(real.peak_mib, rel=0.05)
    return real, predicted


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 3}, {"use_cache": False}], ids=str)
def test_generation(settings, device):
    sample = {"input_ids": IDS[:, :8], **settings}
    real, predicted = assert_predicted(language_model, sample, device, workload=bl.Generation(60))
    assert predicted.kv_cache_mib == pytest.approx(real.kv_cache_mib, nan_ok=True)


@pytest.mark.parametrize("settings", [{}, {"use_cache": False}], ids=str)
def test_a_few_tokens_give_what_all_would(settings, monkeypatch):
    def figures():
        sample = {"input_ids": IDS[:, :8], **settings}
        options = {"workload": bl.Generation(20), "metrics": ("compute", "memory"), "devices": "cpu", "isolate": False}
        result = bl.benchmark(language_model("meta", attn_implementation="eager"), sample, **options)
        return result.compute.macs, result.memory["cpu"].peak_mib

    quick = figures()
    monkeypatch.setattr(decoding, "FOLLOWED_TOKENS", 100)
    assert quick == figures()


def test_a_window_that_is_passed_later_makes_an_upper_bound():
    def build(device):
        return language_model(device, "mistral", sliding_window=24)

    real, predicted = (memory(build(place), IDS[:, :8], workload=bl.Generation(60)) for place in ("cpu", "meta"))
    assert {"peak_mib", "kv_cache_mib"} <= set(predicted.upper_bounds) and predicted.peak_mib >= real.peak_mib
    assert bl.measure_compute(build("meta"), IDS[:, :8], workload=bl.Generation(60), isolate=False).estimated


def test_many_short_prompts_can_need_more_than_a_long_one():
    long, many = IDS[:1], IDS[:, :4]
    peaks = [
        memory(language_model("meta"), sample, workload=bl.Generation(1000)).peak_mib
        for sample in (long, many, bl.Samples([long, many]))
    ]
    assert peaks[0] < peaks[1] == peaks[2]


def checkpointed(device):
    model = language_model(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def with_adapters(device):
    model = language_model(device).requires_grad_(False)
    for layer in model.model.layers:
        with torch.device(device):
            layer.self_attn.q_proj = nn.Sequential(layer.self_attn.q_proj, nn.Linear(64, 4), nn.Linear(4, 64))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "workload", "precision"),
    [
        (language_model, bl.Inference(), "bf16"),
        (language_model, bl.Training(), "bf16"),
        (checkpointed, bl.Training(), "bf16"),
        (language_model, bl.Training(optimizer=torch.optim.Adafactor), None),
        (with_adapters, bl.Training(accumulate=3), None),
        (language_model, bl.Training(optimizer=lambda weights: torch.optim.AdamW(weights, fused=True)), None),
    ],
)
def test_autocast_and_training(build, workload, precision, device):
    assert_predicted(build, LABELLED, device, workload=workload, precision=precision)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(8))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                output.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return output


@pytest.mark.parametrize("workload", [bl.Inference(), bl.Training()], ids=repr)
@pytest.mark.parametrize("x", [torch.ones(512, 32), torch.randn(512, 32)], ids=["crowded", "spread"])
def test_a_mixture_of_experts_gets_an_upper_bound(workload, x):
    with torch.device("meta"):
        shapes = Experts()
    real, predicted = (memory(model, x, workload=workload) for model in (Experts(), shapes))
    assert "peak_mib" in predicted.upper_bounds and "≤" in predicted._repr_html_()
    assert 0.99 * real.peak_mib <= predicted.peak_mib < 3 * real.peak_mib
    counts = [bl.measure_compute(model, x, workload=workload, isolate=False).macs for model in (Experts(), shapes)]
    assert counts[0] == counts[1]


def test_a_path_that_depends_on_values_is_refused():
    layer = nn.Linear(4, 4, device="meta")
    with pytest.raises(bl.UnsupportedDeviceError) as raised:
        memory(lambda x: layer(x) if layer(x).argmax(-1).item() else x, torch.ones(1, 4), device="cuda")
    assert raised.value.reason.code == "needs_values"


def test_a_card_fuses_attention_that_has_dropout():
    def peak_mib(device, length):
        layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True, device="meta")
        return memory(layer, torch.ones(1, length, 64), workload=bl.Training(), device=device).activations_mib

    growths = {device: peak_mib(device, 4096) / peak_mib(device, 2048) for device in ("cpu", "cuda")}
    assert growths["cpu"] > 3.5 and growths["cuda"] == pytest.approx(2, abs=0.1)


def test_a_card_rounds_and_updates_all_weights_at_once():
    assert memory(nn.Linear(1, 1, device="meta"), torch.ones(1), device="cuda").peak_mib * 2**20 == 4 * 512
    model = nn.Sequential(*[nn.Linear(512, 512, bias=False, device="meta") for _ in range(16)])
    peaks = [memory(model, torch.ones(1, 512), workload=bl.Training(), device=one).peak_mib for one in ("cpu", "cuda")]
    assert peaks == pytest.approx([4 * 16 + 3, 5 * 16], abs=1.1)


def test_what_fits_on_a_card_leaves_room_for_the_rest():
    model, x = nn.Linear(2**14, 2**14, device="meta"), torch.ones(2, 2**14)
    limits = {"memory_cuda_peak_mib": "4GiB"}
    found = bl.largest_batch(model, x, limits, device="cuda", isolate=False)
    record = found.memory["cuda"]
    assert 4090 < record.needed_mib <= 4096 and record.peak_mib < 2900
    with pytest.raises(AssertionError, match="card needs"):
        bl.check(found, {"memory_cuda_peak_mib": 3000})


def test_a_sweep_shows_what_fits(tmp_path):
    def build(batch, length):
        return nn.Linear(1024, 1024, device="meta"), torch.empty(batch, length, 1024, device="meta")

    found = bl.sweep(build, {"batch": [1, 64], "length": [128, 8192]}, metrics="memory", devices="cuda")
    limits = {"memory_cuda_peak_mib": "2GiB"}
    (axes,) = found.plot(limits=limits).axes
    assert [text.get_weight() for text in axes.texts] == ["bold", "bold", "bold", "normal"]
    found.save(tmp_path / "sweep.json")
    assert (
        bl.load(tmp_path / "sweep.json").results[0].memory["cuda"].needed_mib
        == found.results[0].memory["cuda"].needed_mib
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_a_real_model_on_an_absent_card_stays_unavailable():
    with pytest.warns(bl.BenchmarkWarning):
        results = [
            bl.benchmark(nn.Linear(2, 2), torch.ones(2), metrics="memory", devices="cuda"),
            *bl.sweep(lambda n: (nn.Linear(n, 2), torch.ones(n)), {"n": [2]}, metrics="memory", devices="cuda").results,
        ]
    assert [result.memory["cuda"].status for result in results] == ["unavailable"] * 2


def test_shards_are_for_a_meta_model():
    whole, share = (memory(language_model("meta"), LABELLED, workload=bl.Training(shards=n)) for n in (1, 4))
    for name in ("weights_mib", "gradients_mib", "optimizer_mib"):
        assert getattr(share, name) == pytest.approx(getattr(whole, name) / 4, rel=0.01)
    with pytest.raises(bl.UnsupportedDeviceError, match="torchrun"):
        memory(language_model("cpu"), LABELLED, workload=bl.Training(shards=4))


def test_no_weights_needs_only_the_config(tmp_path):
    config = transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    saved = tmp_path / "result.json"
    assert main(["run", f"hf:{tmp_path}", "--no-weights", "--generate", "50", "-d", "cuda", "--save", str(saved)]) == 0
    result = bl.load(saved)
    assert result.memory["cuda"].kv_cache_mib * 2**20 == 2 * 2 * (128 + 49) * 32 * 2
    assert result.size.bytes_by_dtype["bfloat16"] >= 2 * result.size.num_params and result.compute.macs > 0


def test_a_config_without_an_architecture_says_that_it_has_no_head(tmp_path):
    transformers.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    with pytest.warns(bl.BenchmarkWarning, match="without a head"):
        model, _ = load_from_hub(f"hf:{tmp_path}", no_weights=True)
    assert type(model) is transformers.LlamaModel


def test_each_length_of_prompt_has_its_own_token_times():
    prompts = bl.Samples([{"input_ids": IDS[:1, :length]} for length in (4, 64)])
    result = bl.benchmark(language_model("cpu"), prompts, workload=bl.Generation(3), metrics="speed", steps=2)
    for row in result.by_shape().query("device == 'cpu'").itertuples():
        assert row.prompt_tokens == row.elements and math.isclose(
            row.ttft_ms + 2 * row.tpot_ms, row.p50_ms, rel_tol=0.5
        )


def test_a_head_that_is_stored_untied_is_counted_and_a_decoder_trains_on_a_whole_target(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2).to_dict()
    counts = []
    for is_tied in (True, False):
        stored = config | {"tie_word_embeddings": is_tied, "architectures": ["T5ForConditionalGeneration"]}
        (tmp_path / "config.json").write_text(json.dumps(stored))
        assert main(["run", f"hf:{tmp_path}", "--no-weights", "--train", "--save", str(tmp_path / "r.json")]) == 0
        result = bl.load(tmp_path / "r.json")
        counts.append(result.size.num_params)
    assert counts[1] - counts[0] == 64 * 16 and "decoder_input_ids=int64[1, 128]" in result.setup["inputs"]


def test_a_text_that_is_longer_than_the_table_of_positions_does_not_fit():
    with torch.device("meta"):
        model = transformers.GPT2Model(transformers.GPT2Config(n_positions=16, n_embd=8, n_layer=1, n_head=1))
    assert bl.measure_memory(model, torch.ones(1, 16, dtype=torch.long), device="cuda").peak_mib > 0
    with pytest.raises(bl.BenchmarkError, match="16 rows"):
        bl.measure_memory(model, torch.ones(1, 17, dtype=torch.long), device="cuda")


def test_whisper_is_followed_to_its_end():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIDE.items()}
    config = transformers.WhisperConfig(d_model=32, max_source_positions=50, **sizes)
    sample = {"input_features": torch.zeros(1, 80, 100)}
    peaks_mib = []
    for device in ("meta", "cpu"):
        with torch.device(device):
            model = transformers.WhisperForConditionalGeneration(config)
        peaks_mib.append(bl.measure_memory(model, sample, workload=bl.Generation(4)).peak_mib)
    assert peaks_mib[0] == pytest.approx(peaks_mib[1], rel=0.05)
