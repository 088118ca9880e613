"""The ops that models and the runner call. The twins' docstrings define them."""

from rorqual.ops.attention import twin as attention
from rorqual.ops.compressed import twin as compressed
from rorqual.ops.embedding import twin as embedding
from rorqual.ops.engram import twin as engram
from rorqual.ops.matmul import twin as matmul
from rorqual.ops.moe import twin as moe
from rorqual.ops.norm import twin as norm
from rorqual.ops.parcels import twin as parcels
from rorqual.ops.sampling import twin as sampling
from rorqual.ops.sparse import twin as sparse
from rorqual.ops.streams import twin as streams
from rorqual.ops.trees import twin as trees


class Ops:
    """Bound to the twins. A subclass rebinds each op to a kernel with the same signature."""

    embed = staticmethod(embedding.embed)
    add_norm = staticmethod(norm.add_norm)
    norm_linear = staticmethod(matmul.norm_linear)
    mlp = staticmethod(matmul.mlp)
    logits = staticmethod(matmul.logits)
    linear = staticmethod(matmul.linear)
    moe = staticmethod(moe.moe)

    pick_experts = staticmethod(parcels.pick_experts)
    pack = staticmethod(parcels.pack)
    run_parcels = staticmethod(parcels.run_parcels)
    sum_results = staticmethod(parcels.sum_results)

    write_latent = staticmethod(attention.write_latent)
    latent_attention = staticmethod(attention.latent_attention)
    grouped_attention = staticmethod(attention.grouped_attention)

    write_index = staticmethod(sparse.write_index)
    select = staticmethod(sparse.select)
    sparse_attention = staticmethod(sparse.sparse_attention)

    write_entries = staticmethod(compressed.write_entries)
    compress = staticmethod(compressed.compress)
    choose_entries = staticmethod(compressed.choose_entries)
    window_attention = staticmethod(compressed.window_attention)
    read_streams = staticmethod(streams.read_streams)
    write_streams = staticmethod(streams.write_streams)
    add_outputs = staticmethod(streams.add_outputs)
    engram_lookup = staticmethod(engram.engram_lookup)
    engram_update = staticmethod(engram.engram_update)

    sample = staticmethod(sampling.sample)
    propose = staticmethod(sampling.propose)

    place = staticmethod(trees.place)
    branch = staticmethod(trees.branch)
    prune = staticmethod(trees.prune)
    accept = staticmethod(trees.accept)
    compact = staticmethod(trees.compact)
