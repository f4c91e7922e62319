"""Published architectures from transformers, timm and torchvision, with small random weights and no downloads."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from benchmark_lib import Inputs

BATCH = 3  # no other dimension of a text or a sound has this size
TOKENS = 10
WIDTH = 32
CLASSES = 5


@dataclass
class Built:
    model: nn.Module
    sample: Inputs
    labels: dict | None = None  # keywords that make the model give its own loss
    target: torch.Tensor | None = None  # or else the classes
    generates: bool = False


# transformers. A config gets each of these sizes that it has a setting for.

SIZES = {
    WIDTH: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embed_dim projection_dim "
    "mamba_d_ssm lru_width attention_hidden_size pooler_hidden_size true_hidden_size intra_bottleneck_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim d_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_local_experts "
    "num_experts n_routed_experts rotary_dim",
    8: "head_dim d_kv d_head",
    64: "vocab_size max_position_embeddings n_positions",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id eos_token_id forced_eos_token_id",
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
IMAGE = {"image_size": 32, "patch_size": 8}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
SOUND = {
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}
SETTINGS = {
    "git": {"vision_config": VISION | IMAGE},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "longt5": {"local_radius": 3},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    # Their random masks make a count take many draws. WavLM and data2vec keep theirs.
    "wav2vec2": {"apply_spec_augment": False},
    "hubert": {"apply_spec_augment": False},
    "t5": {"decoder_start_token_id": 0},
    "led": {"attention_window": 4},
    "longformer": {"attention_window": 4},
    "big_bird": {"attention_type": "original_full"},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 12, "begin_suppress_tokens": None},
    "swin": {"embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 2, "patch_size": 4},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
}


def tiny_config(kind, **settings):
    from transformers import CONFIG_MAPPING

    own = vars(CONFIG_MAPPING[kind]())
    derived = {"falcon": ("head_dim",), "xlnet": ("max_position_embeddings",)}.get(kind, ())
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in own}
    sizes = {name: size for name, size in sizes.items() if name not in derived}
    sizes |= {name: 0.0 for name in own if name.endswith("layerdrop")}  # the oracle counts one step
    return CONFIG_MAPPING[kind](**sizes | settings | SETTINGS.get(kind, {}))


def from_transformers(head, kind, **settings):
    import transformers

    return getattr(transformers, f"AutoModelFor{head}").from_config(tiny_config(kind, **settings))


def ids(length=TOKENS):
    return torch.randint(2, 60, (BATCH, length), device="cpu")


def images(side):
    return torch.randn(BATCH, 3, side, side, device="cpu")


def classes():
    return torch.randint(CLASSES, (BATCH,), device="cpu")


def text(padded):
    """Ids and a mask, with one text that is shorter than the others."""
    mask = torch.ones(BATCH, TOKENS, dtype=torch.long, device="cpu")
    mask[0, padded] = 0
    return {"input_ids": ids() * mask, "attention_mask": mask}


def decoder(kind):
    return Built(from_transformers("CausalLM", kind), Inputs(**text(slice(2))), {"labels": ids()}, generates=True)


def captioner(kind):
    sample = Inputs(input_ids=ids(), pixel_values=images(32))
    return Built(from_transformers("CausalLM", kind), sample, {"labels": ids()}, generates=True)


def encoder(kind):
    return Built(from_transformers("MaskedLM", kind), Inputs(**text(slice(-2, None))), {"labels": ids()})


def translator(kind):
    sample = Inputs(**text(slice(-2, None)), decoder_input_ids=ids(4))
    return Built(from_transformers("Seq2SeqLM", kind), sample, {"labels": ids(4)}, generates=True)


def transcriber(kind):
    sample = Inputs(input_features=torch.randn(BATCH, 8, 24, device="cpu"), decoder_input_ids=ids(4))
    return Built(from_transformers("SpeechSeq2Seq", kind), sample, {"labels": ids(4)})


def listener(kind):
    model = from_transformers("AudioClassification", kind, num_labels=CLASSES, **SOUND)
    return Built(model, Inputs(input_values=torch.randn(BATCH, 200, device="cpu")), {"labels": classes()})


def viewer(kind):
    model = from_transformers("ImageClassification", kind, num_labels=CLASSES, **IMAGE)
    return Built(model, Inputs(pixel_values=images(32)), {"labels": classes()})


FAMILIES = {
    decoder: """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo
        gpt_neox gptj gpt_bigcode opt bloom falcon mpt codegen starcoder2 stablelm olmo olmo2 olmoe cohere granite glm
        deepseek_v3 smollm3 xglm biogpt mamba mamba2 rwkv""",
    captioner: "git",
    encoder: """bert roberta distilbert albert electra deberta deberta-v2 mpnet mobilebert convbert roformer longformer
        big_bird modernbert xlm-roberta""",
    translator: "bart mbart pegasus marian blenderbot t5 mt5 longt5 led m2m_100",
    transcriber: "whisper",
    listener: "wav2vec2 hubert wavlm data2vec-audio",
    viewer: "vit deit beit dinov2 swin convnext resnet",
}


# timm and torchvision, in their smallest sizes

TIMM = """test_vit test_resnet test_efficientnet test_convnext test_convnext2 test_nfnet test_byobnet test_mambaout
    mobilenetv3_small_050 mobilenetv4_conv_small_035 lcnet_035 tinynet_e ghostnet_050 regnety_002 mobilevit_xxs
    edgenext_xx_small efficientvit_b0 xcit_nano_12_p16_224 pvt_v2_b0 repghostnet_050 dla46x_c starnet_s050"""
TORCHVISION = "squeezenet1_1 shufflenet_v2_x0_5 mobilenet_v3_small mnasnet0_5"


def from_timm(name):
    import timm

    sizes = {"img_size": 64} if name == "test_vit" else {}
    return Built(timm.create_model(name, num_classes=CLASSES, **sizes), Inputs(images(64)), target=classes())


def from_torchvision(name):
    from torchvision import models

    blocks = {"depth": 3, "w_0": 16, "w_a": 8.0, "w_m": 2.0, "group_width": 8, "se_ratio": 0.25}
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    shrunk = {
        "resnet": partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]),
        "densenet": partial(models.DenseNet, 4, (2, 2), 8),
        "mobilenet_v2": partial(models.MobileNetV2, width_mult=0.25),
        "regnet": lambda **head: models.RegNet(regnet_blocks(**blocks), **head),
        "convnext": partial(models.ConvNeXt, stages, stochastic_depth_prob=0.1),
        "vit": partial(models.VisionTransformer, 64, 16, 2, 4, WIDTH, 48),
        "swin": partial(models.SwinTransformer, [4, 4], 8, [2, 2], [1, 2], [4, 4]),
    }
    build = shrunk.get(name, partial(models.get_model, name))
    return Built(build(num_classes=CLASSES), Inputs(images(64)), target=classes())


def regnet_blocks(**sizes):
    from torchvision.models.regnet import BlockParams

    with torch.device("cpu"):  # it works out the widths in tensors
        return BlockParams.from_init_params(**sizes)


BUILDERS = {
    f"transformers/{kind}": partial(family, kind) for family, kinds in FAMILIES.items() for kind in kinds.split()
}
BUILDERS |= {f"timm/{name}": partial(from_timm, name) for name in TIMM.split()}
BUILDERS |= {
    f"torchvision/{name}": partial(from_torchvision, name)
    for name in [*TORCHVISION.split(), "resnet", "densenet", "mobilenet_v2", "regnet", "convnext", "vit", "swin"]
}


def build(name, device="cpu"):
    """The same sample whatever the device. It stays on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        built = BUILDERS[name]()
        if device != "cpu":
            with torch.device(device):
                built.model = BUILDERS[name]().model
    return built
