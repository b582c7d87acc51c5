"""The scalar expression language, in which every pointwise op is written once.

`expr` defines the language, `casts` and `functions` are written in it, and each engine family
has a renderer for it. It has selects and no branches, so any expression vectorizes.
"""
