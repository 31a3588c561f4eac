"""Download vLLM's sdists from the user's package index into the cache."""

import ast
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

from kvpatch.errors import Unavailable, Unsupported, note
from kvpatch.files import cache_dir, locked, temp_path
from kvpatch.pins import Pin

TIMEOUT_SECONDS = 60
_TRUE = ("1", "y", "yes", "t", "true", "on")


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sdist_path(pin: Pin) -> Path:
    """Return a pin's sdist, downloaded if need be, with its checksum verified."""
    return fetch_release(pin.version, pin.sha256)


def cached_sdist(version: str) -> Path:
    return cache_dir() / "sdists" / f"vllm-{version}.tar.gz"


def fetch_release(version: str, sha256: str | None = None) -> Path:
    """Return any release's sdist. Without `sha256`, the index's digest is used."""
    path = cached_sdist(version)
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
                raise Unavailable(
                    f"the download of {path.name} has sha256 {actual}, not "
                    f"{expected}: check pip's index setting and run again"
                )
            os.replace(temp, path)
        finally:
            temp.unlink(missing_ok=True)
    return path


def _download(version: str, temp: Path, final: Path) -> str | None:
    """Write the sdist to `temp`, and return the sha256 that its index gives."""
    # Imported late: most commands never download, and these are slow to load.
    import pypi_simple
    import requests

    note(f"downloading {final.name}")
    settings = pip_settings()
    links = settings.get("find-links", "").split()
    for link in links:
        place = Path(unquote(link.removeprefix("file://"))).expanduser()
        for local in (place, place / final.name):
            if local.name == final.name and local.is_file():
                shutil.copyfile(local, temp)
                return None
    pages = [link for link in links if link.startswith(("http:", "https:"))]
    no_index = settings.get("no-index", "").lower() in _TRUE
    if not no_index:
        index = settings.get("index-url", pypi_simple.PYPI_SIMPLE_ENDPOINT)
        indexes = [index, *settings.get("extra-index-url", "").split()]
        pages += [f"{url.rstrip('/')}/vllm/" for url in indexes]

    session = requests.Session()
    session.verify = settings.get("cert", True)
    if proxy := settings.get("proxy"):
        session.proxies = {"http": proxy, "https": proxy}
    failures = []
    with pypi_simple.PyPISimple(session=session) as client:
        for url in pages:
            try:
                response = session.get(url, timeout=TIMEOUT_SECONDS)
                if response.status_code == 404:
                    continue
                response.raise_for_status()
                page = pypi_simple.ProjectPage.from_response(response, "vllm")
                for package in page.packages:
                    if package.filename == final.name:
                        client.download_package(
                            package, temp, verify=False, timeout=TIMEOUT_SECONDS
                        )
                        return package.digests.get("sha256")
            except (requests.RequestException, ValueError) as error:
                shown = re.sub(r"//[^/]*@", "//", url)
                failures.append(f"from {shown} ({type(error).__name__})")
    if failures or no_index:
        why = failures[0] if failures else "with pip set to no-index"
        raise Unavailable(
            f"can't download {final.name} {why}: "
            f"check the network and pip's index setting, or put the file at {final}"
        )
    raise Unsupported(
        f"the package index has no sdist of vLLM {version}: check the version, "
        f"or put the file at {final}"
    )


def pip_settings() -> dict[str, str]:
    """Return the options that `pip download` would use."""
    listing = ""
    for pip in ([sys.executable, "-m", "pip"], ["pip"], ["pip3"]):
        if shutil.which(pip[0]):
            result = subprocess.run([*pip, "config", "list"], capture_output=True)
            if result.returncode == 0:
                listing = result.stdout.decode(errors="replace")
                break
    settings = {}
    for section in ("global", "install", "download"):
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.M):
            settings[key] = ast.literal_eval(value)
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            settings[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return settings
