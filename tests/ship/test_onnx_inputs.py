import pytest
import torch
from torch import nn

from lightning_selective import SelectiveModel


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(30, 8), nn.Embedding(40, 8), nn.Linear(8, 3)

    def forward(self, input_ids, token_type_ids=None, attention_mask=None):
        tokens = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        tokens = nn.functional.scaled_dot_product_attention(*[tokens[:, None]] * 3)[:, 0]
        if token_type_ids is not None:
            tokens = tokens + token_type_ids[..., None]
        return self.out((tokens * attention_mask[..., None]).sum(1))


def comments(rows, length, names):
    return {name: torch.randint(30 if name == "input_ids" else 2, (rows, length)) for name in names}


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        (["input_ids", "token_type_ids"], ["attention_mask"]),
        ([], ["attention_mask", "input_ids"]),
    ],
)
def test_a_text_model_takes_any_length_under_its_own_names(positional, keywords):
    runtime, shipped = pytest.importorskip("onnxruntime"), SelectiveModel(Text(), 1.0)
    example = comments(4, 12, positional).values()
    shipped.to_onnx("text.onnx", *example, confidence=True, **comments(4, 12, keywords))
    session = runtime.InferenceSession("text.onnx")
    assert [each.name for each in session.get_inputs()] == positional + keywords
    for rows, length in [(1, 1), (9, 5), (3, 40)]:
        batch = comments(rows, length, positional + keywords)
        outputs = session.run(None, {name: each.numpy() for name, each in batch.items()})
        for actual, expected in zip(outputs, shipped.with_confidence(**batch), strict=True):
            torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=1e-4)


class Truncates(Text):
    def forward(self, ids):
        return self.out(self.words(ids[:, :14] if ids.shape[1] > 14 else ids).sum(1))


class Pools(Text):
    def forward(self, ids):
        return self.out(nn.functional.adaptive_avg_pool1d(self.words(ids).mT, 3).amax(2))


@pytest.mark.parametrize("model", [Truncates, Pools])
def test_a_length_that_the_exporter_bakes_in_is_refused_and_not_miscounted(model):
    runtime = pytest.importorskip("onnxruntime")
    with pytest.warns(UserWarning, match="only the length 12"):
        SelectiveModel(model(), 1.0).to_onnx("text.onnx", torch.randint(30, (4, 12)))
    session = runtime.InferenceSession("text.onnx")
    assert session.get_inputs()[0].shape[1] == 12
    assert [each.name for each in session.get_outputs()] == ["prediction", "abstain"]
