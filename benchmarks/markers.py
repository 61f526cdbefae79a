"""Real fits of markers: a detection limit, a latent trait, and seven markers of mixed type."""

import argparse
import sys
import tomllib
from functools import partial

from benchmarks import command
from benchmarks.bench import REPOSITORY
from benchmarks.events import real_fit
from benchmarks.machine import describe

COLORECTAL = {
    "time": "year",
    # One visit is recorded after its subject's death.
    "late_visits": "drop",
    "markers": {
        "size": {"formula": "tumor_size ~ year + year:treatment + (year | id)", "lower_limit": -3.33}
    },
    "events": {"death": {"formula": "Surv(years, status) ~ treatment + C(who_ps) + value(size)"}},
}
PAQUID = {
    "time": "year",
    "traits": {"cognition": {"formula": "~ year * I(age_entry - 75) + cep + (year | id)"}},
    "markers": {
        name: {"formula": f"{name} ~ value(cognition)", "link": link}
        for name, link in (("mmse", "beta"), ("bvrt", "beta"), ("ist", "ispline"))
    },
    "events": {
        "dementia": {
            "formula": "Surv(years, status) ~ cep + male + value(cognition)",
            "time_offset": "age_entry",
            "terminal": False,
        }
    },
}


def main() -> int:
    mixed = tomllib.loads((REPOSITORY / "configs" / "pbc_mixed.toml").read_text())
    del mixed["data"]
    models = {"colorectal": COLORECTAL, "paquid": PAQUID, "pbc": mixed}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.markers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, metavar="CASE", help=", ".join(models))
    options = command.parse(parser, repeats=1, timeout=3600)
    with command.open_bench(options) as bench:
        machine = describe(bench, {})
        sections = {
            name: command.measure(name, partial(real_fit, name, models[name]), bench)
            for name in options.only or models
        }
    return command.finish("Markers", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
