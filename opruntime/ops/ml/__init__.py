"""The ai.onnx.ml domain: classical models and their preprocessing, as scikit-learn's and boosting exporters write them.

Its specification leaves much open, such as the scores of a binary classifier. There we follow ONNX Runtime.
"""
