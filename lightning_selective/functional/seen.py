"""Were these rows seen before? Rows are reduced to keys, and a set of keys to a short `fingerprint`.

Inputs can repeat by chance, so a match alone proves nothing. If two sets are independent draws of one population, each
copy of a value falls into either set by chance. Rows that return break that, and two tests measure by how much.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from pandas.util import hash_array
from scipy.stats import binom
from torch import Tensor

_FALSE_ALARM = 1e-6
_PRIME = 2**31 - 1


def keys_of(columns: Iterable[Tensor]) -> Tensor:
    """Return ``[N]``: a hash of each row of some ``[N, ...]`` tensors. This does not wait for the device.

    Neither the tensors' order nor zeros that pad the end of a row change it.
    """
    sums = []
    for column in columns:
        column = column.detach().unsqueeze(-1).flatten(1)
        column = column[:, :: 1 + column.shape[1] // 4096]  # enough of an image to tell it from any other
        if column.is_floating_point():
            column = column.float().view(torch.int32)
        places = torch.arange(1, column.shape[1] + 1, device=column.device)
        factors = (places * 48271) ** 2 % _PRIME
        sums.append((column.long() % _PRIME).mul_(factors).remainder_(_PRIME).sum(1))
    return torch.stack([each.to(sums[0].device) for each in sums]).sum(0)


def fingerprint(keys: Tensor, size: int) -> str:
    """Describe a set of keys, whatever their order. The text holds no row, only counts and hashes.

    Its parts are the number of keys, how many occur once and twice, a digest of them all, and a sample: the ``size``
    lowest hashes of those that occur once.
    """
    counts, singles, digest = _count(keys)
    pairs, sample = (counts == 2).sum(), singles[:size].tobytes().hex()
    return f"{len(keys)}:{len(singles)}:{pairs}:{digest}:{sample}"


def have_returned(keys: Tensor, fingerprints: Iterable[str]) -> bool:
    """Whether ``keys`` share more with any of the fingerprints than repeated inputs explain."""
    counts, singles, digest = _count(keys)
    rows, pairs = len(keys), (counts == 2).sum()
    for seen in fingerprints:
        *sizes, seen_digest, seen_sample = seen.split(":")
        seen_rows, seen_singles, seen_pairs = map(int, sizes)
        if seen_digest == digest:
            # The chance that dealing the rows of both sets anew gives each set the same number of every key.
            log_chance = binom.logpmf(counts, 2 * counts, 0.5).sum() - binom.logpmf(rows, 2 * rows, 0.5)
            if np.exp(log_chance) < _FALSE_ALARM:
                return True
        if seen_sample:
            # Of the keys that occur twice in both sets together, the chance that so many occur once in each.
            sample = np.frombuffer(bytes.fromhex(seen_sample), np.uint32)
            matches = (singles.searchsorted(sample, "right") - singles.searchsorted(sample)).sum()
            across, within = 2 * seen_rows * rows * len(sample) / seen_singles, seen_rows**2 + rows**2
            if binom.sf(matches - 1, matches + seen_pairs + pairs, across / (across + within)) < _FALSE_ALARM:
                return True
    return False


def _count(keys: Tensor) -> tuple[np.ndarray, np.ndarray, str]:
    """Return how often each distinct key occurs, the ascending hashes of those that occur once, and a digest of all."""
    hashes, counts = np.unique(hash_array(keys.cpu().numpy()).astype(np.uint32), return_counts=True)
    digest = hashlib.sha256(hashes.tobytes() + counts.tobytes()).hexdigest()
    return counts, hashes[counts == 1], digest[:16]
