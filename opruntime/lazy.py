"""A `cached_property` without a lock, as from Python 3.12 on.

Before, all instances of a class shared one, and a child that was forked while another thread held it would hang.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: object, owner: type | None = None) -> object:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
