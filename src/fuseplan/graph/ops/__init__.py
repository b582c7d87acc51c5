"""The ops, one module a family. Each declaration holds its shape rule and NumPy reference."""
