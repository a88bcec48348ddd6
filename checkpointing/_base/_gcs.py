"""The folders of a hierarchical GCS bucket, which outlive their objects."""

import contextlib
import itertools
from typing import Any

from muster.checkpointing._base._parallel import in_parallel


def remove_empty_folders(filesystem: Any, bucket: str, path: str, timeout: float) -> None:
    """GCS refuses to delete a folder with anything in it, so this cannot harm another job."""
    names, page = [], None
    while page != "":
        query = {"prefix": f"{path}/", "pageToken": page, "json_out": True, "timeout": timeout}
        found = filesystem.call("GET", "b/{}/folders", bucket, **query)
        names += [item["name"] for item in found.get("items", [])]
        page = found.get("nextPageToken", "")

    def remove(name: str) -> None:
        with contextlib.suppress(Exception):  # It is gone already, or holds the user's files.
            filesystem.call("DELETE", "b/{}/folders/{}", bucket, name, timeout=timeout)

    deepest_first = sorted({*names, f"{path}/"}, key=lambda name: -name.count("/"))
    for _, level in itertools.groupby(deepest_first, lambda name: name.count("/")):
        in_parallel(remove, list(level))
