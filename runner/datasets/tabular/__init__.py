"""Tables: the types of their columns, and fitting and encoding them."""
