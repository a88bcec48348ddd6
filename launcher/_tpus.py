"""What `muster run` must refuse on TPUs, whose hosts are wired into slices. Pure functions."""

import re
import zlib
from collections.abc import Mapping


def slice_name(least: int, most: int, processes: int, host: str, environ: Mapping[str, str]) -> str:
    """What all the launchers of a job must share, or "" if there is nothing."""
    if processes > 1:
        raise ValueError(
            f"One process takes all of a host's TPU chips, but -n is {processes}. Leave it out, "
            "or set JAX_PLATFORMS=cpu."
        )
    if least < most:
        raise ValueError(
            f"A TPU slice cannot shrink, but --hosts is {least}:{most}. Give the number of its "
            "hosts. The job then waits for a lost one to come back."
        )
    workers = environ.get("TPU_WORKER_HOSTNAMES", "").strip()
    slices = int(environ.get("MEGASCALE_NUM_SLICES", "").strip() or 1)
    if workers and most != (size := slices * len(workers.split(","))):
        raise ValueError(
            f"A job on TPUs needs every host of its slices and no other, which makes {size}, but "
            f"--hosts is {most}. Pass --hosts {size}, with --rendezvous."
        )
    if most == 1 or slices > 1:
        return ""
    # So a host of another slice is refused, and does not stand by in vain.
    vm = re.fullmatch(r"(t1v-n-\w+)-w-\d+", host)
    return f"{zlib.crc32(workers.encode()):08x}" if workers else vm[1] if vm else ""
