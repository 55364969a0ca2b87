"""A run's two checkpoints: the best, which is tested, and the last, from which it resumes."""

from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_selective.tables import DataError


class MovableCheckpoint(ModelCheckpoint):
    """Remembers the best epoch after the run's folder was moved or copied, which Lightning's own forgets."""

    @property
    def state_key(self) -> str:
        return super().state_key.replace(type(self).__name__, "ModelCheckpoint", 1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def here(path: str) -> str:
            name = PureWindowsPath(path).name  # which takes either kind of slash
            return str(Path(str(self.dirpath), name)) if name else ""

        paths = {key: here(state_dict[key]) for key in ("best_model_path", "kth_best_model_path", "last_model_path")}
        scores = {here(path): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict({**state_dict, **paths, "best_k_models": scores, "dirpath": self.dirpath})


def checkpoint_callbacks(output: Path, select: str) -> list[ModelCheckpoint]:
    """The best, and then the last."""
    folder: dict[str, Any] = {"dirpath": output / "checkpoints", "enable_version_counter": False}
    key = None if select == "last" else f"val_selective/{select}"
    return [
        MovableCheckpoint(filename="best", monitor=key, mode="max", **folder),
        MovableCheckpoint(filename="last", **folder),
    ]


def load_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DataError(f"{path} is missing. Restore it, or train again with another --output.")
    return torch.load(path, map_location="cpu", weights_only=True)


def resume_from(config: Any) -> Path | None:
    last = Path(config.output, "checkpoints", "last.ckpt")
    if not (config.resume and last.exists()):
        return None
    epochs = load_checkpoint(last)["epoch"] + 1
    if 0 <= config.epochs < epochs:
        raise DataError(f"{config.output} has trained for {epochs} epochs. Resume it with --epochs {epochs} or more.")
    return last
