"""What the `np`, `nd` and `sym` front ends have in common. There is no arithmetic here."""
