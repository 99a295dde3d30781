"""The lock under which plans are made and kernels compiled.

A fork waits for it, so that the child inherits neither half a plan nor LLVM in mid-compilation. Planning compiles, so
with a lock for each, a fork that took them in the other order would wait for ever.
"""

import os
import threading

planning_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=planning_lock.acquire,
        after_in_parent=planning_lock.release,
        after_in_child=planning_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
