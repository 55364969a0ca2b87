"""Were these rows seen before? Rows are reduced to keys, and a set of keys to a short `Fingerprint`.

Inputs can repeat by chance, so a match alone proves nothing. If two sets are independent draws of one population, each
copy of a value falls into either set by chance. Rows that return break that, and two tests measure by how much.
"""

import hashlib
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

_FALSE_ALARM = 1e-6
_PRIME = 2**31 - 1


def keys_of(columns: Iterable[Tensor]) -> Tensor:
    """``[N]``: a hash of each row of some ``[N, ...]`` tensors. It does not wait for the device.

    Neither the tensors' order nor zeros that pad the end of a row change it.
    """
    sums = []
    for column in columns:
        column = column.detach().unsqueeze(-1).flatten(1)
        column = column[:, :: 1 + column.shape[1] // 4096]  # enough of an image to tell it from any other
        if column.is_floating_point():
            column = column.float().view(torch.int32)
        factors = _factors(column.shape[1], column.device)
        sums.append((column.long() % _PRIME).mul_(factors).remainder_(_PRIME).sum(1))
    return torch.stack([each.to(sums[0].device) for each in sums]).sum(0)


@lru_cache(maxsize=64)
def _factors(width: int, device: torch.device) -> Tensor:
    places = torch.arange(1, width + 1, device=device)
    return (places * 48271 % _PRIME) ** 2 % _PRIME


class Fingerprint(NamedTuple):
    """What is kept of a set of keys, whatever their order. It holds no row, only counts and hashes."""

    rows: int
    singles: int
    """How many keys occur once."""
    pairs: int
    """How many occur twice."""
    digest: str
    """Of all the keys."""
    sample: str
    """The lowest hashes of the keys that occur once, in hexadecimal."""

    @classmethod
    def of(cls, keys: Tensor, size: int) -> "Fingerprint":
        hashes, counts = _count(keys)
        singles = hashes[counts == 1]
        sample = singles[:size].astype(">u4").tobytes().hex()
        return cls(len(keys), len(singles), int((counts == 2).sum()), _digest(hashes, counts), sample)

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        rows, singles, pairs, digest, sample = text.split(":")
        return cls(int(rows), int(singles), int(pairs), digest, sample)

    def __str__(self) -> str:
        return ":".join(map(str, self))


def have_returned(keys: Tensor, fingerprints: Iterable[Fingerprint]) -> bool:
    """Whether ``keys`` share more with any of the fingerprints than repeated inputs explain."""
    if not len(keys):
        return False
    hashes, counts = _count(keys)
    digest = _digest(hashes, counts)
    for seen in fingerprints:
        if seen.digest == digest and _chance_of_equal_counts(counts) < _FALSE_ALARM:
            return True
        if seen.sample and _chance_of_matches(seen, hashes, counts) < _FALSE_ALARM:
            return True
    return False


def _count(keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The keys' distinct 32-bit hashes in ascending order, and how often each occurs."""
    mixed = keys.cpu().numpy().astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    return np.unique(mixed >> np.uint64(32), return_counts=True)


def _digest(hashes: np.ndarray, counts: np.ndarray) -> str:
    return hashlib.sha256(hashes.astype("<u4").tobytes() + counts.astype("<u8").tobytes()).hexdigest()[:16]


def _chance_of_equal_counts(counts: np.ndarray) -> float:
    """The chance that dealing the rows of two sets anew gives each set the same number of every key."""
    sizes, keys = np.unique(counts, return_counts=True)
    each_key = (keys * stats.binom.logpmf(sizes, 2 * sizes, 0.5)).sum()
    return math.exp(each_key - stats.binom.logpmf(counts.sum(), 2 * counts.sum(), 0.5))


def _chance_of_matches(seen: Fingerprint, hashes: np.ndarray, counts: np.ndarray) -> float:
    """Of the keys that occur twice in both sets together, the chance that so many occur once in each."""
    sample = np.frombuffer(bytes.fromhex(seen.sample), ">u4").astype(np.uint64)
    places = hashes.searchsorted(sample).clip(max=len(hashes) - 1)
    matches = int(((hashes[places] == sample) & (counts[places] == 1)).sum())
    rows = int(counts.sum())
    across = 2 * seen.rows * rows * len(sample) / seen.singles
    within = seen.rows**2 + rows**2
    pairs = matches + seen.pairs + int((counts == 2).sum())
    return float(stats.binom.sf(matches - 1, pairs, across / (across + within)))
