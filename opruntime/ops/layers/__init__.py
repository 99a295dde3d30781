"""A network's normalisations, Softmax and Dropout."""
