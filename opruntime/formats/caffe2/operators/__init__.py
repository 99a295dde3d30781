"""The translation of each Caffe2 operator, by family. Importing a module fills its part of the table."""

from opruntime.formats.caffe2.operators import arithmetic, fillers, images, layers, movement, stylizer, training

__all__ = ["arithmetic", "fillers", "images", "layers", "movement", "stylizer", "training"]
