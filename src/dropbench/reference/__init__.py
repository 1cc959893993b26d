"""Forward, backward, dropout and optimizers from scratch in float64 NumPy: the meaning of the spec, and its judge.

The formulas run on plain arrays to train, and on `Rounded` arrays to say how far float32 may stray from them.
"""
