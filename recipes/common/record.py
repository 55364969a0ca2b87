"""What a run ran on: its settings, and a fingerprint of its rows and splits. Resuming and comparing go by it."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_selective.files import write_file
from lightning_selective.tables import DataError
from recipes.common.recipe import SPLITS, Examples, Recipe, seeded_split

RECORD_VERSION = 1

RUN_FILES = (
    "record.json",
    "config.yaml",
    "hparams.yaml",
    "checkpoints",
    "summary.json",
    "predictions.csv",
    "figure.png",
    "head.safetensors",
)

# These say where things are, or what to do now. Where one of them chooses rows, the fingerprint shows it.
_NOT_SETTINGS = {
    *("data", "split_file", "skip_missing_images", "download", "download_url", "cache", "output", "workers"),
    *("config", "inspect", "resume", "retest", "assume_same_rows", "repair", "trainer"),
}
_TRAINER_SETTINGS = (
    *("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "sync_batchnorm"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "overfit_batches", "fast_dev_run"),
    *("val_check_interval", "check_val_every_n_epoch", "max_steps", "max_time", "callbacks"),
)
# These say how long to train, so a resumed run may change them.
_LENGTH_SETTINGS = {"epochs", "trainer.max_steps", "trainer.max_time", "trainer.callbacks"}


@dataclass
class Record:
    settings: dict[str, Any]
    data: dict[str, str]
    """The fingerprint of each split, and the ``path`` that the rows were read from."""
    ids: np.ndarray
    """A hash of each row's content."""
    test_ids: list[str]
    config_text: str

    def files(self, config: Any) -> dict[str, str]:
        """The record as it is kept in the run's folder. A file that was given as ``--config`` is left as it is."""
        stored = {"version": RECORD_VERSION, "settings": self.settings, "data": self.data, "test_ids": self.test_ids}
        files = {"record.json": json.dumps(stored)}
        saved = Path(config.output, "config.yaml")
        if not (saved.exists() and any(saved.samefile(given) for given in config.config or [])):
            files["config.yaml"] = self.config_text
        return files


def split_by_text(texts: list[str], shares: Sequence[float], config: Any) -> np.ndarray:
    """A seeded split of rows that have no key but their text. Equal texts stay together."""
    if getattr(config, "assume_same_rows", False):
        raise DataError(
            "Version 0.3 split these rows by their position, so its training rows would now be tested. "
            "Train again, without --assume_same_rows and with another --output."
        )
    return seeded_split(np.array(texts, dtype=object), shares, config.split_seed)


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def _settings(config_text: str) -> dict[str, Any]:
    options = yaml.safe_load(config_text)
    settings = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
    return settings | {f"trainer.{name}": options["trainer"].get(name) for name in _TRAINER_SETTINGS}


def record_of(recipe: Recipe, config: Any, config_text: str, examples: Examples, contents: Sequence[Any]) -> Record:
    """``contents`` are each row's texts, or the hash of its image, so neither the order nor the folder matters."""
    columns = [examples.label, examples.attribute, *examples.flags.values(), examples.study, examples.cluster]
    values = [np.asarray(column).tolist() for column in columns if column is not None]
    ids = np.array([_hash(row) for row in zip(contents, *values, strict=True)])
    by_split = {name: sorted(ids[examples.split == split].tolist()) for split, name in enumerate(SPLITS)}
    data = {name: _hash([recipe.group_names, rows]) for name, rows in by_split.items()}
    data["path"] = str(Path(config.data).expanduser().resolve())
    return Record(_settings(config_text), data, ids, by_split["test"], config_text)


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is not a run's file ({error}). Restore it, or choose another --output.") from None
    if version != RECORD_VERSION:
        raise DataError(f"{path} has version {version}, and this checkout reads version {RECORD_VERSION}. Upgrade it.")
    return stored


def _check_settings(folder: Path, before: dict[str, Any], record: Record, config: Any) -> None:
    free = set(_LENGTH_SETTINGS)
    if config.retest and config.mc_dropout:
        free.add("mc_dropout")
    changed = [name for name in before.keys() - free if before[name] != record.settings.get(name)]
    if changed:
        flags = " ".join(f"--{name} {json.dumps(before[name])}" for name in sorted(changed))
        raise DataError(f"{folder} was trained with {flags}. Give the same settings, or start a run of its own.")


def _check_same_run(folder: Path, record: Record, config: Any) -> None:
    """Refuse a checkpoint that was trained with other settings, or on other rows."""
    if not (folder / "record.json").exists():
        if not (config.assume_same_rows and (folder / "config.yaml").exists()):
            raise DataError(
                f"{folder} has no record.json, so its training rows could be among the test rows. If it is a run of "
                "version 0.3 or earlier, and the data's files have not changed since, add --assume_same_rows."
            )
        _check_settings(folder, _settings((folder / "config.yaml").read_text("utf-8")), record, config)
        return
    before = read_json(folder / "record.json")
    _check_settings(folder, before["settings"], record, config)
    changed = [name for name in SPLITS if before["data"][name] != record.data[name]]
    only_lost_test_rows = changed == ["test"] and set(record.test_ids) <= set(before["test_ids"])
    if changed and not (only_lost_test_rows and config.get("skip_missing_images")):
        raise DataError(
            f"{folder} ran on other rows, from {before['data']['path']}: the splits that differ are "
            f"{', '.join(changed)}. Restore those rows, or start a run of its own with another --output."
        )


def _holds_a_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.ckpt")) or (folder / "summary.json").exists()


def _check_no_foreign_files(folder: Path) -> None:
    """Without a record, a file of one of a run's names is the user's own."""
    if (folder / "record.json").exists():
        read_json(folder / "record.json")
    elif folder.is_file():
        raise DataError(f"{folder} is a file. Give a folder as --output.")
    else:
        taken = [name for name in RUN_FILES if os.path.lexists(folder / name)]
        if taken:
            raise DataError(f"The run would overwrite {', '.join(taken)} in {folder}. Choose another --output.")


def claim_output(config: Any, record: Record) -> None:
    """Check that the run may use its folder. An earlier run's files stay as they are until new results exist."""
    if any(int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "RANK", "NODE_RANK", "SLURM_PROCID")):
        return  # a further process of the same run
    output = Path(config.output)
    if config.retest:
        _check_same_run(Path(config.retest), record, config)
        if output.resolve() == Path(config.retest).resolve():
            return
    if _holds_a_run(output):
        if config.retest:
            raise DataError(f"{output} already holds a run. Choose another --output.")
        if not config.resume:
            raise DataError(f"{output} already holds a run. Add --resume to continue it, or choose another --output.")
        _check_same_run(output, record, config)
        return
    _check_no_foreign_files(output)
    for name, content in record.files(config).items():
        write_file(output / name, content)
