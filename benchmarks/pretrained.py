"""Six pretrained models, with examples to tune on and others to check on. It downloads the models.

No labelled data set is used. The pictures are random crops of the photographs that come with scikit-image,
scikit-learn and matplotlib, and each has the label that the float model gives its whole photograph. The sentences are
made from templates, and are labelled by the float model too.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib.cbook
import skimage.data
import sklearn.datasets
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms

EXAMPLES = 1000
PARTS = ("plot", "acting", "music", "ending", "dialogue", "pacing", "camera work")
WORDS = ("dull", "superb", "a mess", "moving", "fine", "forgettable", "clever", "too long", "odd", "a delight")


@dataclass
class Examples:
    inputs: list[dict[str, torch.Tensor]]
    labels: list
    judge: Callable  # from a model's first output and a label to a score

    def score(self, model) -> list[float]:
        return [self.judge(model(**x), label) for x, label in zip(self.inputs, self.labels, strict=True)]


def is_right(logits, label) -> float:
    return float(int(logits.argmax()) == label)


def cosine(embedding, expected) -> float:
    return torch.cosine_similarity(torch.as_tensor(embedding).float(), expected).item()


def photographs() -> list[Image.Image]:
    arrays = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    arrays += [skimage.data.stereo_motorcycle()[0], *sklearn.datasets.load_sample_images().images]
    return [*map(Image.fromarray, arrays), Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))]


def crops(model: nn.Module, _name: str, seed: int, count: int) -> Examples:
    config = timm.data.resolve_model_data_config(model)
    normalize = transforms.Compose([transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])])
    crop = transforms.Compose([transforms.RandomResizedCrop(224, scale=(0.5, 1)), transforms.RandomHorizontalFlip()])
    photos = photographs()
    labels = [int(model(normalize(photo.resize((224, 224)))[None]).argmax()) for photo in photos]
    torch.manual_seed(seed)
    picks = torch.randint(len(photos), (count,)).tolist()
    inputs = [{"x": normalize(crop(photos[pick]))[None]} for pick in picks]
    return Examples(inputs, [labels[pick] for pick in picks], is_right)


def reviews(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    texts = []
    for _ in range(count):
        clauses = [f"the {rng.choice(PARTS)} was {rng.choice(WORDS)}" for _ in range(rng.randint(1, 6))]
        texts.append(rng.choice([", and ", ", but "]).join(clauses))
    return texts


def sentences(model: nn.Module, name: str, seed: int, count: int) -> Examples:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = [dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in reviews(seed, count)]
    outputs = [model(**x) for x in inputs]
    if isinstance(model, Embedder):
        return Examples(inputs, outputs, cosine)
    return Examples(inputs, [int(logits.argmax()) for logits in outputs], is_right)


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).logits


class Embedder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state.mean(1)


def image_model(name: str) -> nn.Module:
    return timm.create_model(name, pretrained=True)


MODELS = {
    "ResNet-18": ("resnet18.a1_in1k", image_model, crops),
    "ResNet-50": ("resnet50.a1_in1k", image_model, crops),
    "MobileNetV3-small": ("mobilenetv3_small_100.lamb_in1k", image_model, crops),
    "ViT-tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", image_model, crops),
    "DistilBERT": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", Classifier, sentences),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", Embedder, sentences),
}


def load(label: str, count: int = EXAMPLES) -> tuple[nn.Module, Examples, Examples]:
    """The model, the examples that a search may see, and as many that it may not."""
    name, build, make = MODELS[label]
    model = build(name).eval().requires_grad_(False)
    return model, make(model, name, 0, count), make(model, name, 1, count)
