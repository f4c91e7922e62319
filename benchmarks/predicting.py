"""Predicted peaks against the allocator's, and what a prediction for a large model costs.

Name the parts to run, or none for all: errors, sharding, cost.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import torchvision
import transformers
from common import header, in_new_process, row, target

import benchmark_lib as bl

transformers.logging.set_verbosity_error()
SIZES = {
    256: "hidden_size d_model n_embd dim word_embed_proj_dim embedding_size",
    768: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim",
    3: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads",
    2: "num_key_value_heads",
    64: "head_dim d_kv",
    4000: "vocab_size",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id eos_token_id forced_eos_token_id",
}
TEXT_MODELS = {
    "CausalLM": "llama qwen3 gemma2 phi3 gpt2 gpt_neox opt bloom falcon",
    "Seq2SeqLM": "t5 bart",
    "MaskedLM": "bert roberta distilbert deberta-v2",
}
VISION_MODELS = "resnet18 mobilenet_v3_small efficientnet_b0 convnext_tiny regnet_y_400mf"
IDS = torch.randint(5, 3000, (2, 128), generator=torch.Generator().manual_seed(0))


def text_model(head, kind):
    own = vars(transformers.CONFIG_MAPPING[kind]())
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in own}
    if kind == "falcon":
        sizes.pop("head_dim", None)
    config = transformers.CONFIG_MAPPING[kind](**sizes | ({"decoder_start_token_id": 0} if kind == "t5" else {}))
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def cases():
    """A name, a builder, and the sample and the options for each column."""
    autocast = {"workload": bl.Training(), "precision": "bf16"}
    for head, kinds in TEXT_MODELS.items():
        sample = {"input_ids": IDS, "labels": IDS}
        runs = {"Inference": (sample, {}), "Training": (sample, {"workload": bl.Training()})}
        runs["Autocast"] = (sample, autocast)
        if head != "MaskedLM":
            runs["Generation"] = ({"input_ids": IDS.reshape(16, 16)}, {"workload": bl.Generation(40)})
        for kind in kinds.split():
            yield kind, partial(text_model, head, kind), runs
    images = torch.randn(4, 3, 128, 128)
    runs = {
        "Inference": (images, {}),
        "Training": (images, {"workload": bl.Training()}),
        "Autocast": (images, autocast),
    }
    for name in VISION_MODELS.split():
        yield name, partial(vision_model, name), runs


def vision_model(name):
    is_meta = torch.empty(0).is_meta
    with torch.device("cpu"):  # RegNet works out its widths in tensors
        model = torchvision.models.get_model(name)
    return model.to("meta") if is_meta else model


def error_of(build, sample, options):
    with torch.device("meta"):
        shapes = build()
    real, predicted = (bl.measure_memory(model, sample, **options).peak_mib for model in (build(), shapes))
    return predicted / real - 1


def errors():
    columns = ("Inference", "Generation", "Training", "Autocast")
    header("Error of the predicted peak", *columns)
    found = {column: [] for column in columns}
    for name, build, runs in cases():
        if os.environ.get("MODELS") and name not in os.environ["MODELS"].split():
            continue
        own = {column: error_of(build, *run) for column, run in runs.items()}
        row(name, *(f"{own[column]:+.1%}" if column in own else "" for column in columns))
        for column, error in own.items():
            found[column].append(error)
    found = [own or [0] for own in found.values()]
    row("Median size", *(f"{statistics.median(map(abs, own)):.1%}" for own in found))
    within = [(sum(abs(error) <= 0.05 for error in own), len(own)) for own in found]
    row("Within 5%", *(target(f"{count} of {total}", count == total) for count, total in within))
    row("Lowest, of -10% allowed", *(target(f"{min(own):+.1%}", min(own) >= -0.1) for own in found))
    row("Highest", *(f"{max(own):+.1%}" for own in found))


def one_rank():
    from torch.distributed.fsdp import fully_shard

    from benchmark_lib.runtimes.loop_changes import repeated_blocks

    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for head, kind in (("CausalLM", "llama"), ("CausalLM", "gpt2"), ("MaskedLM", "bert")):
        for ids in (IDS[:1, :16], IDS):
            model = text_model(head, kind)
            for block in [*repeated_blocks(model), model]:
                fully_shard(block, mesh=mesh)
            sample = {"input_ids": ids, "labels": ids}
            real = bl.measure_memory(model, sample, workload=bl.Training()).peak_mib
            with torch.device("meta"):
                shapes = text_model(head, kind)
            error = bl.measure_memory(shapes, sample, workload=bl.Training(shards=2), isolate=False).peak_mib / real - 1
            if not rank:
                row(
                    f"{kind}, {ids.numel()} tokens",
                    f"{real:.1f} MiB",
                    f"{error:+.1%}",
                    target("10%", abs(error) <= 0.1),
                )
    torch.distributed.destroy_process_group()


def sharding():
    header("FSDP2 on two ranks", "Measured peak", "Error of the prediction", "Target")
    with tempfile.TemporaryDirectory() as folder:
        environ = os.environ | {"STORE": f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [subprocess.Popen([sys.executable, __file__, "one_rank"], env=environ | {"RANK": n}) for n in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]


def predict_llama(sample, workload, **sizes):
    started_s = time.perf_counter()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    memory = bl.measure_memory(model, sample, workload=workload, device="cuda", isolate=False)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(time.perf_counter() - started_s, peak_gib, memory.peak_mib / 1024)


def generating_7b():
    predict_llama({"input_ids": torch.full((1, 1024), 5)}, bl.Generation(1000))


def training_70b():
    ids = torch.full((1, 4096), 5)
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    predict_llama({"input_ids": ids, "labels": ids}, bl.Training(), **sizes, num_key_value_heads=8)


def cost():
    header("A prediction for a card", "Predicted peak", "Cost", "Target")
    for part, name in (("generating_7b", "A 7B Llama generates 1,000 tokens"), ("training_70b", "A 70B Llama trains")):
        time_s, own_gib, predicted_gib = in_new_process(__file__, part)
        verdict = target("60 s, 2 GiB", time_s < 60 and own_gib < 2)
        row(name, f"{predicted_gib:,.1f} GiB", f"{time_s:.0f} s, {own_gib:.2f} GiB", verdict)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["errors", "sharding", "cost"]:
        globals()[part]()
