"""Arrays of every framework, seen as an address and a `ArrayMeta`.

`framework_of` finds an array's adapter. No framework is imported until its arrays turn up.
"""
