"""What is timed. Each model is written once, over the primitives of `peers.library.Library`.

To add one, write a function that gives a `Program`, and list its sizes with `@workload`.
"""

from workloads import arrays, dense, images, science, sequences, sparse  # noqa: F401
from workloads.declaring import CASES, Case, smallest

__all__ = ["CASES", "Case", "smallest"]
