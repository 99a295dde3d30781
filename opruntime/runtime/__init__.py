"""Planning and running graphs."""

from opruntime.runtime.session import Session

__all__ = ["Session"]
