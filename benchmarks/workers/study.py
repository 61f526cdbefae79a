"""Run a `jmjax` command, and report the peak memory of it and its workers. Arguments: ANSWER COMMAND..."""

import json
import resource
import sys
from pathlib import Path

from jmjax.cli import main

if __name__ == "__main__":
    answer = Path(sys.argv.pop(1))
    try:
        main()
    finally:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        whose = {"main": resource.RUSAGE_SELF, "worker": resource.RUSAGE_CHILDREN}
        answer.write_text(
            json.dumps({name: resource.getrusage(who).ru_maxrss / unit for name, who in whose.items()})
        )
