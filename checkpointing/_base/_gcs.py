"""The kinds of GCS bucket that need more than plain objects: hierarchical and zonal ones."""

import contextlib
import itertools
from typing import Any, NamedTuple

from muster.checkpointing._base._parallel import in_parallel

_layouts: dict[str, "BucketLayout"] = {}


class BucketLayout(NamedTuple):
    hierarchical: bool = False  # Its folders outlive their objects.
    zonal: bool = False  # It takes writes only over gRPC, and cannot copy an object.


def layout_of(filesystem: Any, bucket: str, timeout: float) -> BucketLayout:
    if bucket not in _layouts:
        try:
            request = "GET", "b/{}/storageLayout", bucket
            found = filesystem.call(*request, json_out=True, timeout=timeout)
        except OSError as error:  # An emulator lacks the call, and a narrow grant forbids it.
            if not isinstance(error, FileNotFoundError) and "Forbidden" not in str(error):
                raise
            found = {}
        hierarchical = bool(found.get("hierarchicalNamespace", {}).get("enabled"))
        _layouts[bucket] = BucketLayout(hierarchical, found.get("locationType") == "zone")
    return _layouts[bucket]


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
