"""From a typed graph to a function of raw buffers. One op and a whole network take the same road.

`rewrite` reduces a graph to primitives, `fusion` groups them into kernels, `lowering` turns groups
into steps, `memory` packs temporaries, and `program` writes the function. `derivative` splits a
graph into forward and backward, and `plan` caches all of this for each op and signature.
"""
