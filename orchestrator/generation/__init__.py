"""One generation: fit the prompt, call the engine in raw or chat mode, and record its output."""
