"""When a host collects garbage. By Python's defaults that took a fifth of its time on S3."""

import gc

# The net allocations between collections. The library makes almost no cyclic garbage.
_WHILE_IMPORTING, _WHILE_LOADING = 300_000, 10_000


class Collector:
    """Create it before the imports."""

    def __init__(self) -> None:
        self.usual = gc.get_threshold()
        self._is_starting = True
        gc.set_threshold(_WHILE_IMPORTING)

    def after_message(self, runs_users_code: bool) -> None:
        """The first message comes after the last large import. A user's code keeps the defaults."""
        if self._is_starting and not runs_users_code:
            gc.freeze()  # Or each generation would scan all that has been imported.
        self._is_starting = False
        gc.set_threshold(self.usual[0] if runs_users_code else _WHILE_LOADING)

    def after_feed(self, failed: bool) -> None:
        gc.unfreeze()  # That includes the first feed's own objects.
        if failed:  # The error's traceback may be in a cycle with the stages' buffers.
            gc.collect()
