"""How the library tells its user of a problem that does not end the pass."""

import logging
import warnings

logger = logging.getLogger("asyncpipe")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Attributed to the caller, since a stage's stack has no frame of the user's."""
    warnings.warn(message, category, stacklevel=2)
