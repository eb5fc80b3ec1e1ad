"""Code generators over the traced ops."""
