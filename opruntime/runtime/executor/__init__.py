"""Linking a plan, and running it. Nothing here knows a graph, or tells operators apart.

An `executable` is a linked plan. It gets its constants from the Session's `weights`, and runs `python_steps` and
`native_steps`; each of the latter is a `table` of words that the run's `sizes` fill in.
"""
