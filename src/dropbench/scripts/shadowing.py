"""Each layer of a shadowed pass, held against the reference."""
def is_due(made, affordable): return False
def shadow(made, backward, findings, step): pass
