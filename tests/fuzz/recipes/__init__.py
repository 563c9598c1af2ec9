"""For each operator, a function that adds a random use of it to a graph.

A recipe may write a node that onnxruntime rejects. The graph is then drawn again.
"""

from tests.fuzz.recipes import (  # noqa: F401
    attention,
    axes,
    elementwise,
    images,
    layers,
    microsoft,
    movement,
    quantisation,
    rarities,
    series,
    structure,
)
from tests.fuzz.recipes.book import RECIPES

__all__ = ["RECIPES"]
