"""What the operating system says of the processor. Each system has a module.

Where cores differ, all of it is about the performance cores. A launch ends when its slowest task does, so by default
the efficiency cores are left alone.
"""

import contextlib
import math
import sys
from typing import Any

if sys.platform == "win32":
    from opruntime.kernels.system import windows as _here
elif sys.platform == "darwin":
    from opruntime.kernels.system import macos as _here
else:
    from opruntime.kernels.system import linux as _here

usable_cpus, cache_bytes, arm_features = _here.usable_cpus, _here.cache_bytes, _here.arm_features
processor_identity, yielder = _here.processor_identity, _here.yielder

# Not every system needs these.
clone: Any = getattr(_here, "clone", None)
spare_address_space = getattr(_here, "spare_address_space", lambda: math.inf)
blas_on_this_thread = getattr(_here, "blas_on_this_thread", contextlib.nullcontext)
give_back_pages = getattr(_here, "give_back_pages", lambda library: None)
