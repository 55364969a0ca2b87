"""Laptop mode's cache of frozen features.

Each shard is named by a hash of the weights, the preprocessing and its own inputs. So an interrupted run continues
where it stopped, and a changed model or file can never meet old features.
"""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from lightning_selective.files import write_file
from recipes.common.data import Encoder, TextEncoder

_SHARD, _BATCH = 256, 16


def _fingerprint(network: nn.Module, encode: Encoder) -> bytes:
    recipe: tuple[Any, ...]
    if isinstance(encode, TextEncoder):
        tokenizer = encode.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        recipe = (rules, encode.max_tokens, network.get_submodule("model").config.to_json_string())  # type: ignore[union-attr,operator]
    else:
        recipe = (vars(encode), None, None)
    digest = hashlib.sha256(repr((recipe, network)).encode())
    for name, tensor in network.state_dict().items():
        if ".pooler." not in name:  # unused here, and random when a checkpoint lacks it
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.digest()


def _identity(item: Any) -> Any:
    if not isinstance(item, Path):
        return item
    status = item.stat()  # the change time moves with every write, even one that restores the modification time
    return os.path.abspath(item), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _load(path: Path) -> np.ndarray | None:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None


def cached_features(
    network: nn.Module, inputs: Sequence[Any], encode: Encoder, cache: Path, device: torch.device, workers: int
) -> np.ndarray:
    model = _fingerprint(network, encode)
    shards = [range(start, min(start + _SHARD, len(inputs))) for start in range(0, len(inputs), _SHARD)]
    keys = (hashlib.sha256(model + repr([_identity(inputs[row]) for row in shard]).encode()) for shard in shards)
    files = [cache / f"{key.hexdigest()[:40]}.npy" for key in keys]
    features: list[Any] = list(map(_load, files))
    missing = [index for index, found in enumerate(features) if found is None]
    if missing:
        network.eval().to(device)
        batches = [shards[index][at : at + _BATCH] for index in missing for at in range(0, len(shards[index]), _BATCH)]
        dataset: Any = inputs
        loader = iter(DataLoader(dataset, batch_sampler=batches, collate_fn=encode, num_workers=workers))  # type: ignore[arg-type]
        for index in tqdm(
            missing, desc="Caching features", unit="shard", initial=len(files) - len(missing), total=len(files)
        ):
            with torch.inference_mode():
                parts = [
                    network(move_data_to_device(next(loader), device)) for _ in range(0, len(shards[index]), _BATCH)
                ]
            features[index] = torch.cat(parts).float().cpu().numpy()
            shard = io.BytesIO()
            np.save(shard, features[index])
            write_file(files[index], shard.getvalue())
    return np.concatenate(features)
