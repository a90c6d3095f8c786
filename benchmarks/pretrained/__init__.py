"""Real pretrained weights, served by the engine. docs/accuracy.md has the method and the figures."""
