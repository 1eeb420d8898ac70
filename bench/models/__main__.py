"""Times whole models, with random weights, on a private daemon's device. Needs PyTorch and transformers.

A CPU gets tiny models, which show only that the benchmark works.
"""

import argparse
import importlib
import json
from datetime import date
from pathlib import Path

import attnd
import torch

PARTS = ("attach", "frontend", "leases")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--json", type=Path, help="add the results to this file; the report reads bench/results/models.json"
    )
    options = parser.parse_args()
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part} is not a part; use {', '.join(PARTS)}")
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    with attnd.launch() as client, torch.no_grad():
        about = client.metadata()
        device = "cpu" if about["kernels"] == "cpu" else "cuda:0"
        results |= {"device": about["device"], "torch": torch.__version__, "date": str(date.today())}
        for part in options.parts or PARTS:
            results[part] = importlib.import_module(f".{part}", __package__).measure(client, device)
            print(part, json.dumps(results[part]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


main()
