"""Datasets with known behaviour. Each item is a sample of four floats and a class."""

import os
import time
from pathlib import Path

import torch
from helpers import segfault, spin
from torch.utils.data import Dataset, IterableDataset


class Points(Dataset):
    def __init__(self, length=64, read_s=0.0, transform_s=0.0):
        self.length = length
        self.read_s = read_s
        self.transform_s = transform_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.read_s:
            time.sleep(self.read_s)
        spin(self.transform_s)
        return torch.full((4,), index / self.length), index % 2


class Breaks(Points):
    def __init__(self, at, how="raise"):
        super().__init__()
        self.at = at
        self.how = how

    def __getitem__(self, index):
        if index == self.at and self.how == "crash":
            segfault()
        if index == self.at:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


class SignsIn(Points):
    """Leaves the id of each process that reads it, and hangs from one item on."""

    def __init__(self, folder, hangs_at=None):
        super().__init__()
        self.folder = Path(folder)
        self.hangs_at = hangs_at

    def __getitem__(self, index):
        (self.folder / str(os.getpid())).touch()
        if self.hangs_at is not None and index >= self.hangs_at:
            time.sleep(600)
        return super().__getitem__(index)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(2**18)


class Growing(Dataset):
    """Sorted by length, with a long start of one length."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.ones(2 if index < 12 else 50, 4)
