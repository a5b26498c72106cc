"""Opens any checkpoint that Reloom reads in TransformerLens, with its experts still packed."""

from reloom.lens._load import load

__all__ = ["load"]
