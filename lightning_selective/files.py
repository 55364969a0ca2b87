"""Reading and writing whole files, on this machine or at a URL that fsspec knows."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

import fsspec

FilePath = str | os.PathLike[str]


def url_of(path: FilePath) -> str | None:
    """The path as a URL, or None if it is local. ``Path("s3://x")`` has dropped a slash, which is put back."""
    text = os.fspath(path)
    match = re.match(r"([a-z][\w+.:-]+):[/\\]{1,2}", text, re.IGNORECASE)
    if match is None:
        return None
    if "://" in text:
        return text
    return f"{match[1]}://{Path(text[match.end() :]).as_posix()}"


def local_path(path: FilePath, name: str) -> Path:
    """The path, for an option that cannot take a URL. ``name`` is that option's."""
    if url_of(path):
        raise ValueError(f"{name} must be on this machine, got {url_of(path)}. Write locally, then copy the files.")
    return Path(path)


def read_file(path: FilePath) -> bytes:
    if url_of(path) is None:
        return Path(path).read_bytes()
    filesystem, name = fsspec.core.url_to_fs(url_of(path))
    return filesystem.cat_file(name)


def write_file(path: FilePath, content: str | bytes) -> None:
    """Replace the file whole or not at all, by writing beside it and renaming. Missing folders are made.

    Text is written as UTF-8. A link is followed, and the file keeps its permissions. A device or a pipe, such as
    ``/dev/stdout``, cannot be replaced and is written to.
    """
    data = content.encode() if isinstance(content, str) else content
    url = url_of(path)
    if url is not None:
        _write_remote(url, data)
    elif _is_stream(path):
        with open(path, "ab") as stream:
            stream.write(data)
    else:
        _write_local(Path(os.path.realpath(path)), data)


def _is_stream(path: FilePath) -> bool:
    is_descriptor = re.match(r"/dev/(stdout$|stderr$|fd/)|/proc/\w+/fd/", os.path.abspath(path)) is not None
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


def _write_local(target: Path, data: bytes) -> None:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only. Choose another path, or make it writable.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None
    finally:
        partial.unlink(missing_ok=True)


def _write_remote(url: str, data: bytes) -> None:
    filesystem, target = fsspec.core.url_to_fs(url)
    folder = filesystem._parent(target)
    partial = f"{folder}/.{uuid.uuid4().hex}.part"
    filesystem.makedirs(folder, exist_ok=True)
    try:
        filesystem.pipe_file(partial, data)
        filesystem.mv(partial, target)
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(partial)
