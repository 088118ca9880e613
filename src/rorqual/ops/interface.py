"""The ops that models and the runner call. The twins' docstrings define them."""

from rorqual.ops.twins import attention, linear, moe, sampling, trees


class Ops:
    """Bound to the twins. A subclass rebinds each op to a kernel with the same signature."""

    embed = staticmethod(linear.embed)
    add_norm = staticmethod(linear.add_norm)
    norm_linear = staticmethod(linear.norm_linear)
    mlp = staticmethod(linear.mlp)
    logits = staticmethod(linear.logits)
    linear = staticmethod(linear.linear)
    moe = staticmethod(moe.moe)

    write_latent = staticmethod(attention.write_latent)
    latent_attention = staticmethod(attention.latent_attention)
    grouped_attention = staticmethod(attention.grouped_attention)

    sample = staticmethod(sampling.sample)
    propose = staticmethod(sampling.propose)

    place = staticmethod(trees.place)
    branch = staticmethod(trees.branch)
    prune = staticmethod(trees.prune)
    accept = staticmethod(trees.accept)
    compact = staticmethod(trees.compact)
