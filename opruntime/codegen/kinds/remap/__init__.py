"""Padding, pooling, unfolding and their adjoints, in one pass and in any layout.

In all of them a target cell combines a few source cells along each axis, which `axis_maps` describes. Two kernels apply
such maps: `tabled` looks everything up and takes any sizes, and `unrolled` is quicker where a line's are fixed.
"""
