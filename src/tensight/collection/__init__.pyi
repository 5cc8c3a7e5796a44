from .api import collect as collect
from .reading import Collection as Collection
from .reading import open as open
from .reconstruction import Reconstruction as Reconstruction
from .summary import MapSummary as MapSummary
from .summary import Skipped as Skipped
from .summary import Summary as Summary
