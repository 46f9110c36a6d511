"""One call, from the gate to its result, and the providers that run calls."""
