"""Front ends with another library's interface."""
