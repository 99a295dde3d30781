"""NumPy's functions on Values, as calls to their Builder. `ir` imports this when a program first uses one.

An operator that is a NumPy function says so on its record. The modules here build the rest out of those.
"""

from opruntime.numpy_api import joining, products, reductions, shaping  # noqa: F401 - they fill the table
from opruntime.numpy_api.dispatch import call_function
from opruntime.numpy_api.indexing import index_with_arrays
from opruntime.numpy_api.sizes import sizes_as_value
from opruntime.numpy_api.ufuncs import call_ufunc

__all__ = ["call_function", "call_ufunc", "index_with_arrays", "sizes_as_value"]
