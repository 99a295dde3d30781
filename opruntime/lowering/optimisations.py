"""A switch for each optimisation, so that a test can show what it does. Results are right with any of them off."""

FUSION = True
"""An expression joins the launch that makes its last input: on a product, as its epilogue."""

CHAINS = True
"""Row-wise launches run back to back on one block of rows."""

RECOMPUTATION = True
"""A backward pass works cheap forward values out again instead of keeping them."""

SETUP = True
"""Launches on constants alone, such as packing weights, run once."""

WINOGRAD = True
"""A convolution of a few taps takes Winograd's form where that pays."""

SMALL_GROUPS = True
"""A convolution in groups of a few channels fills each vector with several groups."""

CONCAT_IN_PLACE = True
"""A Concat's inputs are written straight into their slices."""

ATTENTION = True
"""Attention runs as one kernel, which keeps no matrix of scores."""

NARROWING = True
"""A product's float32 weight is packed in 16 bits if they hold every number of it exactly."""

CACHES_IN_PLACE = True
"""A stream's cache grows in place, so that a run writes only its new rows."""

CONTROL_FLOW = True
"""An If, Loop or Scan with small subgraphs runs as generated code."""

PACKED_ROWS = True
"""A product whose left operand lies by columns copies each chunk of it into the tile's order."""

SHORT_SUMS = True
"""Without VNNI, a product with 8-bit weights of a reduced range adds a few steps up in 16 bits."""

INLINED_TILES = True
"""A product of little depth applies its epilogue straight from the tile's registers."""

UNPACKED_OPERANDS = True
"""A product of few rows reads a right operand that is no constant where it lies."""
