"""Download the public VOC archives into the cache."""

import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from anchordet.system.cache import get_cached_directory
from anchordet.system.console import log_info, show_progress
from anchordet.system.errors import UserError

TIMEOUT_SECONDS = 8


def download_archives(archives: Sequence[Any]) -> Path:
    """Return a cached directory with the merged contents of `archives`, each of which has a `url` and an `md5`."""
    directories = [
        get_cached_directory(f"archive-{archive['md5']}", partial(_download_archive, archive["url"], archive["md5"]))
        for archive in archives
    ]

    def link_files(root: Path) -> None:
        # Hard links, so that voc07 and voc0712 share one copy of 2007.
        for directory in directories:
            shutil.copytree(directory, root, copy_function=_link_file, dirs_exist_ok=True)

    return get_cached_directory("voc-" + "-".join(archive["md5"][:8] for archive in archives), link_files)


def _link_file(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.link(source, target)


def _download_archive(url: str, md5: str, directory: Path) -> None:
    remedy = "If you have the data, name its directory with data.root=PATH/VOCdevkit"
    with tempfile.TemporaryFile(dir=directory) as archive:
        checksum = hashlib.md5(usedforsecurity=False)
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                log_info(f"Downloading {url}")
                with show_progress("Downloading", int(response.headers.get("Content-Length", 0)) or None) as advance:
                    while chunk := response.read(1 << 20):
                        archive.write(chunk)
                        checksum.update(chunk)
                        advance(len(chunk))
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Could not download {url}: {getattr(error, 'reason', error)}\n{remedy}") from error
        if checksum.hexdigest() != md5:
            raise UserError(f"{url} does not have the expected MD5 checksum, and was discarded.\n{remedy}")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            tar.extractall(directory, filter="data")
