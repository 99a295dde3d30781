"""Attention without its matrix of scores: the softmax is kept up to date as blocks of keys go by.

The queries of all the heads that share a key head are that head's *rows*. A run's number of rows decides whether
`many_queries` or `few_queries` does the work, and the other's launch then has no tasks.
"""
