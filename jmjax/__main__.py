from __future__ import annotations

from jmjax.cli import main

main()
