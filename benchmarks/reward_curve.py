"""Draws a GRPO run's reward in training and on its held-out prompts, as docs/grpo.svg shows it."""

import argparse
import json
from pathlib import Path

import charts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    records = list(map(json.loads, (parser.parse_args().run / "metrics.jsonl").read_text().splitlines()))
    series = (
        (name, {record["step"]: record["reward"] for record in records if record["kind"] == kind})
        for name, kind in (("training", "train"), ("held out", "eval"))
    )
    print(charts.curves("Mean reward of the samples", *series), end="")


if __name__ == "__main__":
    main()
