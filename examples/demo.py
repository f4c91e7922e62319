"""Benchmark ResNet-18 as float and as INT8. The weights are random, so nothing is downloaded."""

import warnings

import torch
from torchvision import models

from benchmark_lib import benchmark

images = torch.randn(1, 3, 224, 224)
print(benchmark(models.resnet18(), images, name="ResNet-18, float"), end="\n\n\n")

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's notices about the future of its quantization API
        int8 = models.quantization.resnet18(quantize=True)
except (AttributeError, ImportError):  # a torch without its own INT8
    print(benchmark(models.resnet18().bfloat16(), images.bfloat16(), name="ResNet-18, bf16"))
else:
    print(benchmark(int8, images, name="ResNet-18, INT8"))
