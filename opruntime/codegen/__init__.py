"""Generated vector code. Nothing here knows a graph.

The kernels themselves are in `kinds`. The modules beside it are what they are written in (`language`, `functions`,
`formula`, `kernel`), compiled by (`machine`, `compiler`, `lock`) and run by (`team`).
"""
