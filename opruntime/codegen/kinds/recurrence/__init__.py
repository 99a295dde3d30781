"""The steps of an RNN, GRU or LSTM, and of its gradient: the matrix tile multiplies, and the gates follow at once.

A task takes some rows of the batch through every step of one direction, so that no thread waits for another. Where the
rows are few, tasks share the columns of each step instead, and each keeps its part of the weights in its own cache.
"""
