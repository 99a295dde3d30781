"""A plan as plain data, which prints, compares and pickles. It holds no address, thread, closure or weight.

`steps` has the plan itself, `launches` what a step of generated code consists of, and `constants` how a plan refers to
arrays that are known before a run.
"""
