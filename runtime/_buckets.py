"""What a bucket needs beyond its name: the kind of a GCS bucket, and where S3 is."""

import functools
import os
from typing import NamedTuple

_layouts: dict[str, "BucketLayout"] = {}


class BucketLayout(NamedTuple):
    hierarchical: bool = False  # Its folders outlive their objects.
    zonal: bool = False  # It takes writes only over gRPC, and cannot copy an object.


def layout_of(root: str, timeout: float) -> BucketLayout:
    if not root.startswith("gs://"):
        return BucketLayout()
    if (bucket := root.split("/")[2]) not in _layouts:
        import fsspec

        filesystem = fsspec.filesystem("gs", use_listings_cache=False)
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


class S3Settings(NamedTuple):
    region: str
    endpoint: str | None  # None for Amazon's own, where the bucket tells its region.


def s3_settings() -> S3Settings:
    """As AWS's own tools take them from the variables and the profile."""
    return _s3_settings(tuple(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _s3_settings(_: object) -> S3Settings:
    try:
        import botocore.config
        import botocore.session
    except ImportError:
        raise ValueError("S3 needs botocore. Install the extra [s3].") from None

    session, region = botocore.session.get_session(), os.environ.get("AWS_REGION") or None
    chosen, usual = (
        # Unsigned, so that it looks for no credentials.
        session.create_client("s3", region, config=botocore.config.Config(**options)).meta
        for options in (
            {"signature_version": botocore.UNSIGNED, "ignore_configured_endpoint_urls": ignore}
            for ignore in (None, True)
        )
    )
    is_own = chosen.endpoint_url != usual.endpoint_url
    region = "us-east-1" if chosen.region_name == "aws-global" else chosen.region_name
    return S3Settings(region or "us-east-1", chosen.endpoint_url.rstrip("/") if is_own else None)
