"""What is known of a host, in plain numbers that a machine's processes can share. A time is 0 if it has not come."""

import ctypes

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.evidence import Evidence
from img2shards.fetch.scheduling.window import HostWindow, shareable


@shareable
class Health(ctypes.Structure):
    """Rule 3: whether a host is serving. By rule 4, our own network has one too, which all hosts feed."""

    last_success_began: float
    """The start of the latest request with a success. For the network, of the latest new connection with any reply."""
    replied_at: float
    """When any reply last came over the network."""
    served_at: float
    busy_at: float
    """When a success last came, and when a request was last seen waiting for its reply."""
    streak: float
    """The refusals since `served_at`. Those that surely belong to their URLs count for less."""
    dry_spell: float
    """The refusals since it last served a row, as against a trial."""
    failing_since: float
    """When the streak began."""
    rested_at: float
    """When a trial was last refused."""
    in_trial: float
    """True while the latest request to begin, in any process, is a trial that has not ended."""
    busy_while_others_serve: float
    """True if so. Waiting for it then costs the run nothing."""
    not_before: float
    told_until: float
    """When it may next be asked, and when its Retry-After ends."""

    @property
    def stumbling(self) -> bool:
        return self.streak >= constants.SHORT_STREAK

    @property
    def resting(self) -> bool:
        return self.streak >= constants.STREAK

    @property
    def failed_trial(self) -> bool:
        """Whether it has served nothing since it refused a trial."""
        return self.rested_at > self.served_at


@shareable
class HostState(ctypes.Structure):
    window: HostWindow
    health: Health
    of_transient: Evidence
    of_others: Evidence
    """Apart, since a host that says 429 when it is busy may well say 403 only of its bad URLs."""
    owner: float
    leased_until: float
    """A number for the host's name, and until when no other host may have this place in the shared memory."""
