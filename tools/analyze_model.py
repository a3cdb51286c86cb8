#!/usr/bin/env python
"""Count a detectron2 model over a dataset, with the flags of detectron2's tool of this name."""

import sys
from pathlib import Path

# So that it also runs from a clone in which d2flops is not installed.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from d2flops.cli.analyze_model import main
from d2flops.cli.main import run

if __name__ == "__main__":
    run(main)
