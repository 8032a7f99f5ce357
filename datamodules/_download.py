"""Downloads that leave a whole, readable file or none."""

import http.client
import shutil
import urllib.request
from pathlib import Path

from tqdm.auto import tqdm

from sw_lightning._common.paths import replacing
from sw_lightning.files import read_arrays

_TIMEOUT_SECONDS = 60


def download_array(url: str, path: Path) -> None:
    try:
        with replacing(path) as partial:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0)) or None
                with tqdm.wrapattr(response, "read", total=size, desc=path.name) as stream:
                    shutil.copyfileobj(stream, file)
            read_arrays(partial)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OSError(f"could not download {url} ({error}); try again, or save it by hand as {path}") from error
