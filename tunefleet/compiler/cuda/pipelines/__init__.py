"""Matrix products whose loops tunefleet writes itself, as no schedule instruction can.

Tiles are copied to shared memory several steps ahead, while earlier ones are multiplied. A trace
holds an ordinary schedule, which stock TVM builds, and a recipe, which it ignores.
"""
