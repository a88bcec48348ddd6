"""How the launchers of a job agree on each attempt, through a log and datagrams."""

from muster.launcher._agreement._files import (
    MemoryFiles,
    Outage,
    RendezvousError,
    RendezvousFiles,
    StoredFiles,
    job_secret,
)
from muster.launcher._agreement._herald import HOOK_TIMEOUT, Herald, Hook
from muster.launcher._agreement._keys import Cipher, Keys
from muster.launcher._agreement._launcher import ENDING, Launcher
from muster.launcher._agreement._log import RendezvousLog, join
from muster.launcher._agreement._network import Network, NoNetwork, own_address
from muster.launcher._agreement._poller import Superseded
