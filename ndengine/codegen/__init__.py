"""Native code, generated at run time through LLVM. Nothing here knows about ops or arrays.

`scalar` is the language in which ops describe one element. `loops` and `gemm` turn descriptions
into tile functions, which take sizes and strides as arguments and so serve every shape. `runtime`
runs a table of such calls on the thread team. `jit` compiles, and `cache` keeps the result on disk.
"""
