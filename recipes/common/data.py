"""From examples to batches."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_selective import GroupBalancedSampler
from lightning_selective.tables import DataError
from recipes.common.recipe import Examples

Encoder = Callable[[Sequence[Any]], Any]
"""Turns some inputs (files, texts or cached features) into what the network takes."""


class ImageEncoder:
    def __init__(self, size: int, crop: str) -> None:
        from torchvision import transforms

        self.square = crop == "centre_square"
        enlarged = round(size * 256 / 224) if crop == "resize_then_centre" else size
        self.transform = transforms.Compose(
            [
                transforms.Resize((enlarged, enlarged)),
                transforms.CenterCrop(size),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def _load(self, path: Path) -> Tensor:
        from torchvision.transforms.functional import center_crop

        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        except OSError as error:
            raise DataError(f"{path} is not a readable image: {error}") from None
        return self.transform(center_crop(image, min(image.size)) if self.square else image)

    def __call__(self, paths: Sequence[Path]) -> Tensor:
        return torch.stack([self._load(path) for path in paths])


class TextEncoder:
    def __init__(self, model: str, max_tokens: int) -> None:
        from transformers import AutoTokenizer

        self.tokenizer, self.max_tokens = AutoTokenizer.from_pretrained(model), max_tokens

    def __call__(self, texts: Sequence[tuple[str, ...]]) -> dict[str, Tensor]:
        columns = map(list, zip(*texts, strict=True))
        return dict(
            self.tokenizer(*columns, truncation=True, max_length=self.max_tokens, padding=True, return_tensors="pt")
        )

    def lengths(self, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
        """The number of tokens in each row."""
        columns = map(list, zip(*texts, strict=True))
        tokens = self.tokenizer(*columns, truncation=True, max_length=self.max_tokens)
        return np.array([len(row) for row in tokens["input_ids"]])


def stack_features(rows: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(rows))


class Collate:
    """Makes a batch of items. An item is a list of rows: one row, or all the images of a study."""

    def __init__(self, inputs: Sequence[Any], encode: Encoder, examples: Examples) -> None:
        self.inputs, self.encode = inputs, encode
        self.columns = {"label": examples.label, "attribute": examples.attribute, **examples.flags}
        if examples.cluster is not None:
            self.columns["cluster"] = np.unique(np.array(examples.cluster, dtype=object), return_inverse=True)[1]

    def __call__(self, items: list[list[int]]) -> dict[str, Any]:
        first = [rows[0] for rows in items]
        batch = {
            "inputs": self.encode([self.inputs[row] for rows in items for row in rows]),
            **{name: torch.from_numpy(column[first]) for name, column in self.columns.items()},
            "row": torch.tensor(first),
        }
        if any(len(rows) > 1 for rows in items):
            batch["owner"] = torch.tensor([position for position, rows in enumerate(items) for _ in rows])
        return batch


def items_of(examples: Examples, split: int) -> list[list[int]]:
    """For evaluation a study is one item, so no batch boundary or process can ever part its images."""
    rows = np.flatnonzero(examples.split == split).tolist()
    if examples.study is None or split == 0:
        return [[row] for row in rows]
    studies: dict[str, list[int]] = {}
    for row in rows:
        studies.setdefault(examples.study[row], []).append(row)
    return list(studies.values())


def most_positive(logits: Tensor, owner: Tensor, studies: int) -> Tensor:
    """For each study, the position of its image with the highest probability of class 1."""
    mine = owner == torch.arange(studies, device=owner.device).unsqueeze(1)
    return torch.where(mine, logits[:, 1].float() - logits[:, 0].float(), -torch.inf).argmax(1)


class SimilarLengths(DistributedSampler[int]):
    """Another sampler's draws, reordered so that each batch holds texts of similar length and needs little padding.

    It is a `DistributedSampler` so that Lightning does not divide it among the processes a second time.
    """

    BATCHES_SORTED_TOGETHER = 25

    def __init__(self, sampler: DistributedSampler[int], lengths: np.ndarray, batch_size: int) -> None:
        self.sampler, self.lengths, self.batch_size = sampler, lengths, batch_size

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        draws = np.array(list(self.sampler))
        in_full_batches = len(draws) - len(draws) % self.batch_size
        draws, last_batch = draws[:in_full_batches], draws[in_full_batches:]
        window = np.arange(len(draws)) // (self.batch_size * self.BATCHES_SORTED_TOGETHER)
        batches = draws[np.lexsort((self.lengths[draws], window))].reshape(-1, self.batch_size)
        np.random.default_rng([self.sampler.seed, self.sampler.epoch]).shuffle(batches)
        return iter([*batches.ravel().tolist(), *last_batch.tolist()])


class Data(pl.LightningDataModule):
    def __init__(self, examples: Examples, inputs: Sequence[Any], encode: Encoder, config: Any) -> None:
        super().__init__()
        self.items = [items_of(examples, split) for split in range(3)]
        self.training_lengths = None
        if isinstance(encode, TextEncoder) and config.batch_by_length:
            lengths = encode.lengths(inputs)
            self.training_lengths = lengths[examples.split == 0]
            for items in self.items[1:]:
                items.sort(key=lambda rows: lengths[rows[0]])
        self.training_groups = examples.group[examples.split == 0]
        self.seed, self.balanced = config.seed, config.balanced
        self.options = {
            "batch_size": config.batch_size,
            "collate_fn": Collate(inputs, encode, examples),
            "num_workers": 0 if config.laptop else config.workers,
        }

    def _loader(self, items: Any, sampler: Any = None) -> DataLoader[Any]:
        return DataLoader(items, sampler=sampler, **self.options)

    def train_dataloader(self) -> DataLoader[Any]:
        # Either sampler's order depends only on the seed and the epoch, so a resumed run sees the same batches.
        trainer: Any = self.trainer
        items: Any = self.items[0]
        sampler = (
            GroupBalancedSampler(self.training_groups, seed=self.seed)
            if self.balanced
            else DistributedSampler(items, trainer.world_size, trainer.global_rank, seed=self.seed)
        )
        if self.training_lengths is not None:
            sampler = SimilarLengths(sampler, self.training_lengths, self.options["batch_size"])
        sampler.set_epoch(trainer.current_epoch)
        return self._loader(items, sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.items[1])

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.items[2])

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        """Keep one image of each study. It is chosen before the step, so that every MC dropout pass scores that one."""
        if "owner" in batch:
            trainer: Any = self.trainer
            logits = trainer.lightning_module.network(batch["inputs"])
            batch["inputs"] = batch["inputs"][most_positive(logits, batch.pop("owner"), len(batch["label"]))]
        return batch
