"""Hearing of each stage of a fit as it begins."""

from collections.abc import Callable

from jmjax.runtime.progress import Progress


def on_each_stage(hear: Callable[[str], None]) -> None:
    begin = Progress.begin

    def begin_stage(progress: Progress, stage: str) -> None:
        hear(stage)
        begin(progress, stage)

    Progress.begin = begin_stage
