"""`tune` on two pipelines: retrieval with reranking, beside its parts converted by hand, and a detector.

It downloads the models. The texts are made from templates. A pipeline's score on a query is how good its best three
documents are, by the float reranker, as a share of how good the float pipeline's are. By hand, each network is exported
to ONNX Runtime, in float and in dynamic INT8, with and without spinning threads. The fastest that keeps `max_drop`
stands for that work.
"""

import argparse
import copy
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import pretrained
import torch
import transformers
from common import header, row, target
from onnxruntime.quantization import QuantType, quantize_dynamic
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms.functional import to_tensor

import benchmark_lib as bl

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DOCUMENTS = 200
QUERIES = 200
SAMPLES = 48
SHORTLIST = 4
MAX_DROP = 0.05
LEAST_SHARE = 0.9  # of the gain by hand


class Search:
    """From a query to the numbers of its best three documents."""

    def __init__(self, documents: list[str]) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
        self.encoder = transformers.AutoModel.from_pretrained(ENCODER).eval()
        self.ranker = transformers.AutoModelForSequenceClassification.from_pretrained(RANKER).eval()
        self.documents = documents
        self.index = self.embed(documents)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> torch.Tensor:
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt")
        hidden = self.encoder(**tokens)[0] * tokens.attention_mask[..., None]
        return torch.nn.functional.normalize(hidden.sum(1))

    @torch.no_grad()
    def relevance(self, query: str, numbers: list[int]) -> torch.Tensor:
        texts = [self.documents[number] for number in numbers]
        return self.ranker(**self.tokenizer([query] * len(texts), texts, padding=True, return_tensors="pt"))[0][:, 0]

    def __call__(self, query: str) -> list[int]:
        nearest = (self.index @ self.embed([query])[0]).topk(SHORTLIST).indices.tolist()
        return [nearest[at] for at in self.relevance(query, nearest).topk(3).indices]


class Judge:
    """Scores a pipeline on some queries. It asks the float reranker only about answers that it has not seen."""

    def __init__(self, search: Search, queries: list[str]) -> None:
        self.search = search
        self.queries = queries
        self.known = {}
        self.best = [self.worth(query, search(query)) for query in queries]

    def worth(self, query: str, numbers: list[int]) -> float:
        key = (query, *sorted(numbers))
        if key not in self.known:
            self.known[key] = self.search.relevance(query, numbers).sigmoid().sum().item()
        return self.known[key]

    def __call__(self, pipeline) -> list[float]:
        pairs = zip(self.queries, self.best, strict=True)
        return [min(self.worth(query, pipeline(query)) / best, 1) for query, best in pairs]

    def drop(self, pipeline) -> float:
        return 1 - statistics.fmean(self(pipeline))


class FirstOutput(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, input_ids, token_type_ids, attention_mask):
        return self.net(input_ids=input_ids, token_type_ids=token_type_ids, attention_mask=attention_mask)[0]


def files_of(net: torch.nn.Module, tokens: dict, path: Path) -> dict[str, Path]:
    free = {name: {0: "batch", 1: "length"} for name in tokens}
    program = torch.onnx.export(FirstOutput(net).eval(), kwargs=tokens, dynamic_shapes=free, dynamo=True, verbose=False)
    program.save(path)
    graph = onnx.load(path)
    del graph.graph.value_info[:]
    int8 = path.with_suffix(".int8.onnx")
    quantize_dynamic(graph, int8, ["MatMul", "Gemm"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    return {"float": path, "INT8": int8}


def session_of(path: Path, spins: bool):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.force_spinning_stop", str(int(not spins)))
    session = onnxruntime.InferenceSession(path, settings)
    return lambda **tokens: [torch.from_numpy(session.run(None, {name: x.numpy() for name, x in tokens.items()})[0])]


def by_hand(search: Search, folder: Path) -> dict[str, Search]:
    tokens = dict(search.tokenizer(search.documents[:3], padding=True, return_tensors="pt"))
    encoders = files_of(search.encoder, tokens, folder / "encoder.onnx")
    rankers = files_of(search.ranker, tokens, folder / "ranker.onnx")
    variants = {}
    for encoder, ranker, spins in itertools.product(encoders, rankers, (False, True)):
        variant = copy.copy(search)
        variant.encoder = session_of(encoders[encoder], spins)
        variant.ranker = session_of(rankers[ranker], spins)
        variants[f"{encoder} encoder, {ranker} ranker{', spinning' if spins else ''}"] = variant
    return variants


def latencies_ms(pipelines: dict, requests: list, rounds: int) -> dict[str, float]:
    """The median over the rounds of the mean call. The pipelines take turns."""
    passes = {name: [] for name in pipelines}
    order = list(pipelines)
    for _ in range(rounds):
        for name in order:
            time.sleep(0.1)  # for the last one's threads to stop spinning
            pipelines[name](requests[0])
            start_s = time.perf_counter()
            for request in requests:
                pipelines[name](request)
            passes[name].append(1e3 * (time.perf_counter() - start_s) / len(requests))
        order = order[1:] + order[:1]
    return {name: statistics.median(times) for name, times in passes.items()}


def retrieval(max_time: float) -> None:
    search = Search(pretrained.reviews(0, DOCUMENTS))
    seen, unseen = (Judge(search, pretrained.reviews(seed, QUERIES)) for seed in (1, 2))
    samples = bl.Samples(seen.queries[:SAMPLES])
    decision = bl.tune(search, samples, score=seen, max_drop=MAX_DROP, max_time=max_time, progress=False)
    print(decision, file=sys.stderr)
    tuned = decision.apply(search)
    with tempfile.TemporaryDirectory() as folder:
        variants = by_hand(search, Path(folder))
    timed = unseen.queries[:16]
    rough = latencies_ms(variants, timed, rounds=3)
    by_speed = sorted(rough, key=rough.get)
    best = next(name for name in by_speed if all(judge.drop(variants[name]) <= MAX_DROP for judge in (seen, unseen)))
    times = latencies_ms({"original": search, "tuned": tuned, "by hand": variants[best]}, timed, rounds=12)
    ours, theirs = (times["original"] / times[name] for name in ("tuned", "by hand"))
    share = (ours - 1) / (theirs - 1)
    drop = unseen.drop(tuned)
    row("Retrieval, as it is", f"{times['original']:.3g} ms", "")
    row("Retrieval, by hand", f"{best}: {theirs:.2f}x", "")
    row("Retrieval, by `tune`", f"{decision.name}: {ours:.2f}x", "")
    row("Share of the gain by hand, in speed-up above 1", f"{share:.0%}", target("90%", share >= LEAST_SHARE))
    row("Drop on unseen queries", f"{drop:.3f}", target(f"{MAX_DROP}", drop <= MAX_DROP))


def detection(max_time: float) -> None:
    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=4, detections_per_img=10)
    photos = [photo.convert("RGB") for photo in pretrained.photographs()]
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # random weights need statistics of their own
            layer.momentum = 1
    with torch.no_grad():
        images = torch.stack([to_tensor(photo.resize((320, 320))) for photo in photos])
        model.head(list(model.backbone(2 * images - 1).values()))
    model.eval()

    @torch.no_grad()
    def detect(photo):
        return model([to_tensor(photo)])[0]["scores"].numpy()

    decision = bl.tune(detect, bl.Samples(photos[:6]), max_time=max_time, progress=False)
    print(decision, file=sys.stderr)
    tuned = decision.apply(detect)
    times = latencies_ms({"original": detect, "tuned": tuned}, photos[6:], rounds=12)
    error = max(abs(tuned(photo) - detect(photo)).max() for photo in photos[6:])
    row("SSDLite with random weights", f"{decision.name}: {times['original'] / times['tuned']:.2f}x", "")
    row("Its largest change in a score, on unseen photographs", f"{error:.2g}", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["retrieval", "detection"])
    parser.add_argument("--max-time", type=float, default=180, help="seconds for the first search; the second has half")
    arguments = parser.parse_args()
    header("Pipeline", "Measured", "Target")
    if arguments.only != "detection":
        retrieval(arguments.max_time)
    if arguments.only != "retrieval":
        detection(arguments.max_time / 2)


if __name__ == "__main__":
    main()
