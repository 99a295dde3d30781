"""Generated vector code. Nothing here knows a graph.

The kernels themselves are in `kinds`. The modules beside it are what they are written in (`language`, `functions`,
`fusion`, `kernel`), launched with (`arguments`, `schedules`, `recipes`, `structs`), compiled by (`machine`, `compiler`,
`lock`) and run by (`team`).
"""
