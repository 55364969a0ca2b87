"""The networks, and a LightningModule that knows nothing of groups or DRO."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

MC_DROPOUT_RATE = 0.1  # before the last layer of a network that has no dropout of its own


def image_network(name: str, classes: int, pretrained: bool, dropout: float) -> nn.Module:
    """With 0 classes, it gives pooled features."""
    import timm

    return timm.create_model(name, pretrained=pretrained, num_classes=classes, drop_rate=dropout)


class TextNetwork(nn.Module):
    """With 0 classes, it gives the mean of the last layer over the tokens."""

    def __init__(self, name: str, classes: int, pretrained: bool) -> None:
        import transformers

        super().__init__()
        self.classes = classes
        auto = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModel
        config = transformers.AutoConfig.from_pretrained(name, **({"num_labels": classes} if classes else {}))
        if pretrained:  # a last layer made for another number of classes is replaced
            self.model = auto.from_pretrained(name, config=config, ignore_mismatched_sizes=True)
        else:
            self.model = auto.from_config(config)
        self.float()  # transformers keeps the stored type, and training in float16 gives NaN
        self.train()  # from_pretrained leaves dropout off, and Lightning keeps the mode it is given

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        outputs = self.model(**tokens)
        if self.classes:
            return outputs.logits
        mask = tokens["attention_mask"].unsqueeze(2)
        return (outputs.last_hidden_state * mask).sum(1) / mask.sum(1)


class Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module, lr: float, weight_decay: float, adamw: bool) -> None:
        super().__init__()
        self.network, self.lr, self.weight_decay, self.adamw = network, lr, weight_decay, adamw

    def _loss(self, batch: dict[str, Any]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch["inputs"]), batch["label"])

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self._loss(batch)
        self.log("train_loss", loss, batch_size=len(batch["label"]))
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.log("val_loss", self._loss(batch), batch_size=len(batch["label"]), sync_dist=True)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.log("test_loss", self._loss(batch), batch_size=len(batch["label"]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        if not self.adamw:
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=self.weight_decay)
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},  # biases and LayerNorm
        ]
        optimizer = torch.optim.AdamW(groups, self.lr)
        steps = max(1, self.trainer.estimated_stepping_batches)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}
