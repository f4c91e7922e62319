"""What fusing attention gains under ONNX Runtime, for MiniLM at three lengths. It downloads the model."""

import pretrained
import torch
from common import header, row

import benchmark_lib as bl

LENGTHS = (24, 128, 512)


def main() -> None:
    name, build, _ = pretrained.MODELS["MiniLM"]
    model = build(name).eval()
    candidates = {
        "plain": bl.Candidate(model, backend=bl.OnnxRuntime()),
        "fused": bl.Candidate(model, backend=bl.OnnxRuntime(fuse="attention")),
    }
    header("Tokens", "Speed-up in float", "95% interval")
    for length in LENGTHS:
        ids = torch.randint(1000, 2000, (1, length))
        sample = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        comparison = bl.compare(candidates, sample, metrics="speed", devices="cpu", max_time=10, progress=False)
        speedup = comparison.speedup("fused")
        row(str(length), f"{speedup.value:.2f}x", f"{speedup.low:.2f} to {speedup.high:.2f}")


if __name__ == "__main__":
    main()
