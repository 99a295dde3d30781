"""The kinds of generated kernel, and the tiles and tables that they are made from.

A kernel's fields are what its code is specialised on, and its `emit` writes the code. Beside it lie the class of its
arguments, and its schedule. Sizes, unless the graph fixes them, are arguments like strides and pointers, so a new input
shape compiles nothing. No kernel checks bounds: `lowering` must prove or guard every size that it passes.
"""
