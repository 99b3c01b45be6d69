"""Where the time and the memory go: a table by op, and a trace for Perfetto or Chrome.

>>> import json
>>> import ndengine as mx
>>> x = mx.np.ones(3)
>>> with mx.profiler.profile():
...     y = mx.np.exp(mx.np.exp(x))
>>> json.loads(mx.profiler.dumps(format="json"))["Time"]["operator"]["exp"]["Count"]
2

See docs/debugging.md.
"""

from ndengine.profiler.annotations import Counter, Domain, Event, Frame, Marker, Task, scope
from ndengine.profiler.control import (
    dump,
    dump_profile,
    dumps,
    pause,
    profile,
    profiler_set_config,
    profiler_set_state,
    resume,
    set_config,
    set_state,
)

__all__ = [
    "Counter", "Domain", "Event", "Frame", "Marker", "Task", "dump", "dump_profile", "dumps",
    "pause", "profile", "profiler_set_config", "profiler_set_state", "resume", "scope",
    "set_config", "set_state",
]  # fmt: skip
