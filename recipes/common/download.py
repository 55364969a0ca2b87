"""Downloading and unpacking an archive, so that the data folder gets all of it or none of it."""

import http.client
import shutil
import stat
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from tqdm import tqdm

from lightning_selective.cli.files import DataError


def _write(folder: Path, name: str, content: IO[bytes] | None) -> None:
    path = PureWindowsPath(name)  # which splits at either slash, and knows drives
    if path.anchor or ".." in path.parts or content is None:
        raise DataError(
            f"The archive holds {name!r}, which is a link or lies outside its folder. Nothing was unpacked."
        )
    target = folder.joinpath(*path.parts)
    target.parent.mkdir(parents=True, exist_ok=True)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file)


def _unpack(archive: Path, folder: Path) -> None:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in tar:
                if not member.isdir():
                    _write(folder, member.name, tar.extractfile(member) if member.isfile() else None)
            while tar.fileobj.read(2**20):  # gzip verifies its checksum only at the very end
                pass
        return
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            if not entry.is_dir():
                _write(folder, entry.filename, None if stat.S_ISLNK(entry.external_attr >> 16) else zipped.open(entry))


def download(url: str, destination: Path) -> None:
    """Unpack the tar or zip archive at ``url`` as the new folder ``destination``."""
    if destination.exists():
        raise DataError(f"{destination} exists but does not hold the data. Move it away, then download again.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=destination.parent) as scratch:
        archive, unpacked = Path(scratch, "archive"), Path(scratch, "unpacked")
        try:
            with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
                size = int(response.headers.get("Content-Length") or 0)
                with tqdm.wrapattr(response, "read", total=size or None, desc="Downloading") as source:
                    shutil.copyfileobj(source, file)
            if archive.stat().st_size < size:
                raise EOFError(f"the connection closed after {archive.stat().st_size:,} of {size:,} bytes")
            _unpack(archive, unpacked)
            unpacked.rename(destination)
        except (
            OSError,
            EOFError,
            http.client.HTTPException,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise DataError(
                f"Could not download {url}: {error}. Nothing was kept; try again, or unpack it by hand."
            ) from None
