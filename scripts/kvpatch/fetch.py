"""Download vLLM's sdists from the user's package index into the cache."""

import ast
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.files import cache_dir, locked, temp_path
from kvpatch.pins import Pin

TIMEOUT_SECONDS = 60


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def sdist_path(pin: Pin) -> Path:
    """Return a pin's sdist, downloaded if need be, with its checksum verified."""
    return fetch_release(pin.version, pin.sha256)


def fetch_release(version: str, sha256: str | None = None) -> Path:
    """Return any release's sdist. Without `sha256`, the index's digest is used."""
    path = cache_dir() / "sdists" / f"vllm-{version}.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        if path.exists():
            if sha256 in (None, sha256_of(path)):
                return path
            note(f"{path} has the wrong checksum; downloading it again")
        temp = temp_path(path)
        try:
            published = _download(version, temp, path)
            expected, actual = sha256 or published, sha256_of(temp)
            if expected not in (None, actual):
                raise KvpatchError(
                    Exit.ENVIRONMENT,
                    f"the download of {path.name} has sha256 {actual}, not "
                    f"{expected}: check pip's index setting and run again",
                )
            os.replace(temp, path)
        finally:
            temp.unlink(missing_ok=True)
    return path


def _download(version: str, temp: Path, final: Path) -> str | None:
    """Write the sdist to `temp`, and return the sha256 that the index gives."""
    # Imported late: most commands never download, and these are slow to load.
    import pypi_simple
    import requests

    note(f"downloading {final.name}")
    settings = _pip_settings()
    index = settings.get("index-url", pypi_simple.PYPI_SIMPLE_ENDPOINT)
    session = requests.Session()
    session.verify = settings.get("cert", True)
    if proxy := settings.get("proxy"):
        session.proxies = {"http": proxy, "https": proxy}
    try:
        with pypi_simple.PyPISimple(index, session=session) as client:
            page = client.get_project_page("vllm", timeout=TIMEOUT_SECONDS)
            for package in page.packages:
                if package.filename == final.name:
                    client.download_package(
                        package, temp, verify=False, timeout=TIMEOUT_SECONDS
                    )
                    return package.digests.get("sha256")
    except pypi_simple.NoSuchProjectError:
        pass
    except (
        requests.RequestException,
        pypi_simple.UnsupportedContentTypeError,
    ) as error:
        shown = re.sub(r"//[^/]*@", "//", index)
        raise KvpatchError(
            Exit.ENVIRONMENT,
            f"can't download {final.name} from {shown} ({type(error).__name__}): "
            f"check the network and pip's index setting, or put the file at {final}",
        ) from error
    raise KvpatchError(
        Exit.UNSUPPORTED,
        f"the package index has no sdist of vLLM {version}: check the version, "
        f"or put the file at {final}",
    )


def _pip_settings() -> dict[str, str]:
    """Return the options that `pip download` would use."""
    listing = ""
    for pip in ([sys.executable, "-m", "pip"], ["pip"], ["pip3"]):
        if shutil.which(pip[0]):
            result = subprocess.run(
                [*pip, "config", "list"], capture_output=True, text=True
            )
            if result.returncode == 0:
                listing = result.stdout
                break
    settings = {}
    for section in ("global", "install", "download", ":env:"):
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.M):
            settings[key] = ast.literal_eval(value)
    if index := os.environ.get("PIP_INDEX_URL"):
        settings["index-url"] = index
    return settings
