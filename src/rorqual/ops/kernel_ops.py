"""Every op, bound to its kernel."""

from rorqual.ops.attention import kernel as attention
from rorqual.ops.compressed import attend, choose, write
from rorqual.ops.embedding import kernel as embedding
from rorqual.ops.engram import kernel as engram
from rorqual.ops.interface import Ops
from rorqual.ops.matmul import kernel as matmul
from rorqual.ops.moe import kernel as moe
from rorqual.ops.norm import kernel as norm
from rorqual.ops.parcels import kernel as parcels
from rorqual.ops.sampling import kernel as sampling
from rorqual.ops.sparse import kernel as sparse
from rorqual.ops.streams import kernel as streams
from rorqual.ops.trees import kernel as trees


class KernelOps(Ops):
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

    write_entries = staticmethod(write.write_entries)
    compress = staticmethod(write.compress)
    choose_entries = staticmethod(choose.choose_entries)
    window_attention = staticmethod(attend.window_attention)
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
