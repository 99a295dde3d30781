"""Block-quantised matrices in standard ONNX: DequantizeLinear of an initializer, into a product or a Gather.

Both directions keep a matrix at its size, and give each initializer's name to what takes its place.
"""
