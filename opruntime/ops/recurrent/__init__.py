"""RNN, GRU and LSTM. Their cells are in kernels/recurrent.py."""
