"""Files of arrays: MXNet's lists, npy, npz and safetensors. docs/files.md describes them.

Invariants:
  * A file's first bytes choose its reader, and its name never does.
  * Nothing is allocated until the file is known to be long enough to fill it.
  * Nothing in a file is unpickled or evaluated.
  * A save changes the file at its path in one step, or not at all.

The module of each format deals in raw buffers. `arrays` puts handles on them; start reading there.
"""
