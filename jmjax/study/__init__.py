"""Work that takes many fits."""
