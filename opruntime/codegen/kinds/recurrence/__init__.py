"""The steps of an RNN, GRU or LSTM, and of its gradient: the matrix tile multiplies, and the gates follow at once.

A task takes some rows of the batch through every step of one direction, so no thread ever waits for another.
"""
