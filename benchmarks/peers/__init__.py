"""One module for each library. Each defines `build(kind, variant, data)` and `fetch(result)`.

`build` gives a function that does one step, or None if the library cannot do that workload. `fetch`
gives a step's result as a NumPy array. A library that queues work also defines `wait(result)`.
"""
