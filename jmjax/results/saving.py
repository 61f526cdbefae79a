"""`save`, for a fit and a posterior alike."""

from __future__ import annotations

from os import PathLike


class Saving:
    def save(self, path: str | PathLike[str]) -> None:
        """Write one file that `jm.load` opens, in this and every later release.

        It holds no subject's rows or ids. A file already at `path` stays whole until the new one is.

        Raises:
            ModelError: the model's terms would name subjects, or the result is past the size limit.
        """
        from jmjax.results.storage import save

        save(self, path)
