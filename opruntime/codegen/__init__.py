"""Generated vector code. Nothing here knows a graph.

The kernels themselves are in `kinds`. The modules beside it are what they are written in (`language`, `functions`,
`fusion`, `kernel`), launched with (`arguments`, `schedules`, `recipes`, `structs`), compiled by (`machine`, `compiler`,
`llvm`, `generator`, `lock`), loaded by (`elf`, `executable_memory`) and run by (`team`).
"""
