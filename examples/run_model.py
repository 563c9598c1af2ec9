"""Runs a tuned model with the small runtime alone: python examples/run_model.py DIR INPUTS.npz"""

import sys

import numpy as np

from tunefleet_runtime import Session


def main(folder: str, inputs_file: str) -> None:
    session = Session(folder)
    with np.load(inputs_file) as inputs:
        outputs = session.run(None, dict(inputs))
    for declared, output in zip(session.get_outputs(), outputs, strict=True):
        print(f"{declared.name} has the shape {np.shape(output)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
