"""Downloading and unpacking an archive, so that the data folder gets all of it or none of it."""

import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from lightning_selective.tables import DataError

_FORBIDDEN_ON_WINDOWS = re.compile(
    r"""
    [<>:"|?*\x00-\x1f]                                  # these characters
    | [. ]$                                             # a dot or space at the end
    | ^(?=(con|prn|aux|nul|com\d|lpt\d)\ *(\.|$)).      # the first letter of a device's name
    """,
    re.IGNORECASE | re.VERBOSE,
)


def _portable(name: str) -> str:
    """Escape what Windows forbids, as in ``Icon%0D``. Every system does, so that all unpack the same files."""
    return _FORBIDDEN_ON_WINDOWS.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _write(folder: Path, name: str, content: IO[bytes] | None) -> None:
    path = PureWindowsPath(name)  # which splits at either slash, and knows drives
    if path.anchor or ".." in path.parts or content is None:
        raise DataError(
            f"The archive holds {name!r}, which is a link or lies outside its folder. Nothing was unpacked."
        )
    target = folder.joinpath(*map(_portable, path.parts))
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


def download(url: str, destination: Path, checksum: str | None = None) -> None:
    """Unpack the tar or zip archive at ``url`` as the new folder ``destination``."""
    import pooch

    if destination.exists():
        raise DataError(f"{destination} exists but does not hold the data. Move it away, then download again.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=destination.parent) as scratch:
        source = pooch.create(scratch, "", registry={"archive": checksum}, urls={"archive": url}, retry_if_failed=2)
        try:
            _unpack(Path(source.fetch("archive", progressbar=True)), Path(scratch, "unpacked"))
            Path(scratch, "unpacked").rename(destination)
        except DataError:
            raise
        except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"Could not download {url}: {error}. Nothing was kept; try again, or unpack it by hand."
            ) from None
