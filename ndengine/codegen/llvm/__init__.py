"""From scalar expressions to machine code, through LLVM and a disk cache."""
