"""Released records that today's code has no use for."""

from dataclasses import dataclass
from pathlib import Path

from ..data.captions import Fields
from ..data.hub_files import TRIES, HubFile
from ..data.patterns import MAX_NAMES
from ..data.sources import Listing, OnTheHub, SourceShard, Tar
from ..models.settings import Settings

DOWNLOAD_TRIES = TRIES
MAX_SOURCES = MAX_NAMES
UNRECORDED = {key: Settings()[key] for key in ("t5_len", "clip", "clip_len", "shape", "fps", "shift", "least_shift")}


@dataclass
class Source(SourceShard):
    """Any kind of source in one class."""

    listing: Listing | None = None
    hub: tuple[str, str, str] | None = None

    def open(self, scratch: Path, fields: Fields) -> Listing:
        shared = (self.name, self.fingerprint, self.size)
        if self.listing is not None:
            return self.listing
        kind = OnTheHub(*shared, HubFile(*self.hub)) if self.hub else Tar(*shared)
        return kind.open(scratch, fields)


# Whatever `find_sources` gave was a Source, and had both fields.
for kind in SourceShard.__subclasses__():
    Source.register(kind)
SourceShard.listing = SourceShard.hub = None  # type: ignore[attr-defined]
