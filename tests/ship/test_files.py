"""Every file replaces the old one whole or not at all, and a URL never becomes a local folder."""

import contextlib
import os
import stat
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

from lightning_selective import DerivedClassifier, SelectiveModel, evaluate
from lightning_selective.cli import demo
from lightning_selective.files import write_file

resource = pytest.importorskip("resource")
SCORES = torch.randn(400, generator=torch.Generator().manual_seed(0))
TARGET, GROUPS = (SCORES > 0.2).long(), torch.arange(400) % 2
WRITERS = {
    "page": lambda path: evaluate(SCORES, TARGET, GROUPS).to_html(path),
    "derived": lambda path: DerivedClassifier("equalized_odds").fit(SCORES, TARGET, GROUPS).save(path),
    "onnx": lambda path: SelectiveModel(nn.Linear(3, 2), 1.0).to_onnx(path, 9 * torch.eye(3)),
}


@contextlib.contextmanager
def full_disk():
    """No file may grow past 300 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_leaves_the_last_good_file(name):
    path = Path("out/file")
    WRITERS[name](path)
    good = path.read_bytes()
    with pytest.raises(OSError, match="too large"), full_disk():
        WRITERS[name](path)
    assert len(good) > 300 and path.read_bytes() == good and os.listdir("out") == ["file"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_url_is_written_through_fsspec(name):
    WRITERS[name](f"memory://{name}/file")
    assert fsspec.filesystem("memory").ls(name, detail=False) == [f"/{name}/file"] and not os.listdir()
    if name == "derived":
        assert DerivedClassifier.load(Path("memory://derived/file")).rules.keys() == {0, 1}


def test_a_remote_folder_is_written_to_or_refused():
    evaluate(SCORES, TARGET, GROUPS).to_tensorboard(Path("memory://events"), figure=False)
    assert fsspec.filesystem("memory").du("events") > 1000
    with pytest.raises(ValueError, match="--output must be on this machine"):
        demo.run(Path("memory://demo"), 0)
    assert not os.listdir()


def test_links_permissions_and_streams_are_kept(capfd):
    Path("real").write_text("old")
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    write_file("link", "né")
    assert Path("link").is_symlink() and Path("real").read_bytes() == "né".encode()
    assert stat.S_IMODE(os.stat("real").st_mode) == 0o640
    write_file("/dev/stdout", "page")
    assert capfd.readouterr().out == "page"


def test_onnx_weights_in_a_second_file_outlive_a_failed_export(monkeypatch):
    runtime, save = pytest.importorskip("onnxruntime"), torch.onnx.ONNXProgram.save
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", lambda program, path: save(program, path, external_data=True))
    shipped, x = SelectiveModel(nn.Linear(500, 2), 0.2), torch.randn(30, 500)
    shipped.to_onnx("out/model.onnx", x)
    with pytest.raises(OSError, match="too large"), full_disk():
        SelectiveModel(nn.Linear(500, 2), 0.2).to_onnx("out/model.onnx", x)
    session = runtime.InferenceSession("out/model.onnx")
    assert session.run(None, {session.get_inputs()[0].name: x.numpy()})[1].tolist() == shipped(x)[1].tolist()
    assert len(os.listdir("out")) == 2


@pytest.mark.parametrize("name", WRITERS)
def test_no_path_of_this_machine_is_written(name):
    WRITERS[name](Path("file").resolve())
    places = [os.getcwd(), os.path.dirname(torch.__file__), str(Path(__file__).parents[2]), '.py"']
    assert [place for place in places if place.encode() in Path("file").read_bytes()] == []
